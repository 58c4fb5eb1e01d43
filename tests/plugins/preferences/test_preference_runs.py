"""The preference tasks keep the promise, and the reference is always the initial model."""

import json
import math
import re
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from isotrain import RunStopped, UserError
from isotrain.cli.main import main
from isotrain.compose.compose import compose
from isotrain.model.description import describe
from isotrain.testing import LAYOUTS, check_layouts, tiny_run
from support.corpus import save_records
from support.faults import local_plugin
from support.preferences import PAIRS, task_and_data
from support.reference import read_metrics

_, ZERO_2, ZERO_3, TENSOR, PIPELINE = LAYOUTS
LORA, INT8 = "plugins.lora.enabled=true", "plugins.int8.enabled=true"
SOME_WHOLE = ZERO_3.replace("threshold=0", "threshold=1500")  # Small weights stay gathered.
QUICK = ["optimizer.lr=1e-2", "schedule=constant"]


def figures(run):
    """Those of every step that no layout may change."""
    unwanted = ("step_seconds", "grad_norm")
    return [
        pytest.approx({key: value for key, value in line.items() if key not in unwanted}, abs=1e-4)
        for line in read_metrics(run.dir)
    ]


def assert_same(run, other):
    assert [line.expected for line in figures(run)] == figures(other)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "layouts"),
    [
        ("dpo", [ZERO_3, f"{TENSOR} parallel.sequence=true", f"{PIPELINE} {LORA}"]),
        ("kto", [f"{ZERO_3} {LORA} train.micro_tokens=30", PIPELINE]),
        ("orpo", [f"{ZERO_2} plugins.unpad.enabled=false train.loss=model"]),
        ("reward", [f"{ZERO_3} model.config.model_type=bert", f"{PIPELINE} {LORA}"]),
        ("simpo", [f"cluster.devices=2 parallel.zero=1 {LORA} {INT8}"]),
    ],
)
def test_it_follows_the_plain_loop(task, layouts, tmp_path):
    results = check_layouts(*task_and_data(tmp_path, task), layouts=layouts)
    assert results == dict.fromkeys(layouts, "matches")


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", ["train.micro_batch=4", f"{TENSOR} train.micro_batch=1", f"{LORA} {INT8}"]
)
def test_the_first_step_finds_the_model_equal_to_its_reference(layout, tmp_path):
    run = tiny_run(*task_and_data(tmp_path, "dpo"), *layout.split(), "train.steps=1")
    (first,) = read_metrics(run.dir)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert first["reward_margin"] == first["reward_accuracy"] == 0
    assert run.summary["layout"]["loss"] == "chunked"


@pytest.mark.slow
@pytest.mark.parametrize(("task", "layout"), [("dpo", SOME_WHOLE), ("kto", PIPELINE)])
def test_a_longer_run_scores_its_new_rows_with_the_initial_weights(task, layout, tmp_path, capfd):
    words = [*task_and_data(tmp_path, task), *QUICK, "train.global_batch=4"]
    whole = tiny_run(*words, "train.steps=5", "eval.every=1")
    words += ["eval.every=1", f"run.dir={tmp_path / 'run'}"]
    tiny_run(*words, "train.steps=1")
    capfd.readouterr()
    tiny_run(*words, "train.steps=3", *layout.split())
    assert "log-probabilities for 8 rows" in capfd.readouterr().err
    assert_same(tiny_run(*words, "train.steps=5", "train.micro_batch=auto"), whole)
    assert "log-probabilities" not in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("task", ["dpo", "kto"])
def test_a_stop_during_the_reference_loses_nothing(tmp_path, capfd, task):
    job, here = task_and_data(tmp_path, task), f"run.dir={tmp_path / 'run'}"
    body = """
        @hookimpl
        def weights_loaded(model):
            def stop(*_):
                os.kill(os.getpid(), signal.SIGTERM)

            model.get_input_embeddings().register_forward_pre_hook(stop)
    """

    def rows_to_score(*words):
        """The run stops after its first batch of scores."""
        with pytest.raises(RunStopped):
            tiny_run(*job, here, *words, *local_plugin(tmp_path, "stop", body))
        return int(re.search(r"log-probabilities for (\d+)", capfd.readouterr().err)[1])

    all_rows = rows_to_score("train.seed=1")
    assert rows_to_score() == all_rows  # Another meaning's scores are of no use.
    assert rows_to_score("cluster.devices=2") < all_rows
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
    found, expected = (read_metrics(tiny_run(*job, *words).dir) for words in ([here], []))
    assert [line["loss"] for line in found] == pytest.approx(
        [line["loss"] for line in expected], abs=1e-5
    )


@torch.no_grad()
def log_probability(model, tokenizer, prompt, reply):
    """From transformers' own loss."""
    start, ids = len(tokenizer(prompt).input_ids), tokenizer(prompt + reply).input_ids
    ids.append(tokenizer.eos_token_id)
    labels = torch.tensor([[-100] * start + ids[start:]])
    return -model(torch.tensor([ids]), labels=labels).loss * (len(ids) - start)


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [[], [LORA]])
def test_eval_compares_new_pairs_with_the_initial_model(adapter, tmp_path, capsys):
    start = tiny_run().dir / "model"
    run = tiny_run(*task_and_data(tmp_path, "dpo"), *QUICK, *adapter, f"model.name={start}")
    pairs = [{**pair, "prompt": pair["prompt"].lower()} for pair in PAIRS[:4]]
    tokenizer = AutoTokenizer.from_pretrained(start)
    models = map(AutoModelForCausalLM.from_pretrained, (run.dir / "model", start))
    trained, initial = (
        torch.tensor(
            [
                [
                    log_probability(model, tokenizer, pair["prompt"], pair[side])
                    for side in ("chosen", "rejected")
                ]
                for pair in pairs
            ]
        )
        for model in models
    )
    margins = 0.1 * (trained - initial) @ torch.tensor([1.0, -1.0])
    assert margins.mean() > 0.01
    expected = {
        "eval_loss": -torch.nn.functional.logsigmoid(margins).mean().item(),
        "eval_reward_margin": margins.mean().item(),
    }
    for _ in ("from the checkpoint", "from model/"):
        capsys.readouterr()
        new = save_records(tmp_path / "new.jsonl", pairs)
        assert main(["eval", str(run.dir), f"data.eval={new}", "--json"]) == 0
        results = json.loads(capsys.readouterr().out)
        assert {key: results[key] for key in expected} == pytest.approx(expected, abs=1e-4)
        shutil.rmtree(run.dir / "checkpoints", ignore_errors=True)


@pytest.mark.slow
def test_a_pipeline_gives_the_rewards_that_were_evaluated(tmp_path):
    run = tiny_run(*task_and_data(tmp_path, "reward"), *QUICK)
    reward = pipeline("text-classification", run.dir / "model")
    texts = [pair["prompt"] + pair["chosen"] + reward.tokenizer.eos_token for pair in PAIRS[12:]]
    mean = sum(result["score"] for result in reward(texts)) / len(texts)
    assert read_metrics(run.dir)[-1]["eval_reward_chosen"] == pytest.approx(mean, abs=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("task", ["dpo", "kto", "reward"])
def test_it_follows_the_plain_loop_on_a_gpu(task, tmp_path):
    layouts = ["train.micro_batch=auto", LORA]
    results = check_layouts(*task_and_data(tmp_path, task), layouts=layouts)
    assert results == dict.fromkeys(layouts, "matches")


def described(*overrides):
    config = compose(["task=dpo", "model.pretrained=false", "model.tokenizer=bytes", *overrides])
    return describe(config.model, config.task).config


def test_dropout_is_off_unless_it_is_asked_for(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    config = described(f"model.name={tmp_path}", "model.config.embd_pdrop=0.2")
    assert (config.resid_pdrop, config.attn_pdrop, config.embd_pdrop) == (0, 0, 0.2)


def test_a_balance_loss_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mixtral", "output_router_logits": true}')
    with pytest.raises(UserError, match="does not add the experts' balance loss"):
        described(f"model.name={tmp_path}")
