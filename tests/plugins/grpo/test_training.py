"""GRPO runs: their rollouts, layouts, resumes and failures."""

import shutil

import pytest
import torch

from isotrain import IsotrainError
from isotrain.cli.main import main
from isotrain.testing import LAYOUTS, check_layouts, tiny_run
from support.adapting import command, refusal
from support.corpus import save_records
from support.faults import stop_after
from support.grpo import grpo_run, grpo_words, rollouts
from support.planning import config_only, plan_of
from support.reference import load_model, read_metrics

pytestmark = pytest.mark.slow

KL = ("task.beta=0.1", "task.num_iterations=2", "task.temperature=0.8", "optimizer.lr=0.01")
SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "head_dim": 8}
LONG_PROMPTS = [{"prompt": f"{n} and" * (5 + n % 3)} for n in range(9)]


def log_probs(model, line, temperature=1.0):
    ids, start = torch.tensor(line["prompt_ids"] + line["completion_ids"]), len(line["prompt_ids"])
    logits = model(ids[None]).logits[0, start - 1 : -1] / temperature
    return logits.log_softmax(1).gather(1, ids[start:, None])[:, 0]


def test_the_reward_rises_and_eval_repeats_the_runs_own(tmp_path, capsys):
    words = ("train.steps=20", "optimizer.lr=0.02", "schedule=constant", "data.eval=0.3")
    run = grpo_run(tmp_path, *words, "task.rollouts_mb=0.03")
    first, *_, last = read_metrics(run)
    assert first["reward"] < 0.25 and last["eval_reward"] > 0.6
    assert last["entropy"] < first["entropy"] and last["reward"] == last["reward/letters"]
    assert command(capsys, "eval", run)[0]["eval_reward"] == pytest.approx(last["eval_reward"])
    files = list((run / "rollouts").iterdir())
    assert sum(file.stat().st_size for file in files) <= 30_000 and rollouts(run, 20)


def test_each_step_samples_from_the_weights_that_the_step_before_left(tmp_path):
    words = ("optimizer=sgd", "optimizer.lr=1", "schedule=constant", "task.top_k=20")
    options = {"rewards": ("letters", "near")}
    words += ("task.reward_weights=[1,0.5]",)
    model = load_model(grpo_run(tmp_path, *words, "train.steps=1", **options) / "model")
    run = grpo_run(tmp_path, *words, "train.steps=2", **options)
    assert read_metrics(run)[1]["judged"] == len(rollouts(run, 2)) == 12
    for line in rollouts(run, 2):
        assert line["logprobs"] == pytest.approx(log_probs(model, line).tolist(), abs=1e-5)
        letters, near = line["rewards"].values()
        assert line["reward"] == pytest.approx(letters + (near or 0) / 2)
        assert line["first"] == line["completion_ids"][0]


@pytest.mark.parametrize(
    ("words", "layouts"),
    [
        (KL, LAYOUTS[2:4]),
        ((*KL, "plugins.lora.enabled=true", "plugins.recompute.enabled=true"), LAYOUTS[2:3]),
        pytest.param((*KL, "train.precision=bf16"), LAYOUTS[1:2], marks=pytest.mark.gpu),
    ],
)
def test_layouts_follow_the_plain_loop(tmp_path, words, layouts):
    found = check_layouts(*grpo_words(tmp_path, *words, "data.eval=0.2"), layouts=layouts)
    assert found == dict.fromkeys(layouts, "matches")


@pytest.mark.parametrize(
    ("words", "layout"),
    [
        ("plugins.recompute.enabled=true train.micro_batch=3", LAYOUTS[2]),
        ("plugins.lora.enabled=true train.micro_tokens=64", LAYOUTS[3]),
        pytest.param("train.precision=bf16", "cluster.devices=1", marks=pytest.mark.gpu),
    ],
)
def test_a_shared_prompt_gives_the_plain_loops_update(tmp_path, words, layout):
    words = grpo_words(tmp_path, *KL, *words.split(), records=LONG_PROMPTS)
    assert check_layouts(*words, layouts=[layout]) == {layout: "matches"}


def test_a_long_prompt_is_computed_once_in_the_training_pass(tmp_path):
    (tmp_path / "count.py").write_text(
        "from isotrain import hookimpl\n"
        "@hookimpl\n"
        "def wrap_step(run):\n"
        "    def count(module, args):\n"
        "        print(args[0].numel(), file=open(run.dir / 'computed', 'a'))\n"
        "    return run.model.get_input_embeddings().register_forward_pre_hook(count)\n"
    )
    words = (f"plugins.count.file={tmp_path / 'count.py'}", "train.steps=1", "task.beta=0.1")
    run = grpo_run(tmp_path, *words, "train.micro_batch=8", records=LONG_PROMPTS)
    lines = rollouts(run, 1)
    expected = sum(len(line["prompt_ids"]) - 1 for line in lines[::4])
    expected += sum(1 + len(line["completion_ids"]) for line in lines)
    assert sum(map(int, (run / "computed").read_text().split())) == expected


def test_an_exact_run_goes_on_in_the_middle_of_a_rollout_on_another_layout(tmp_path):
    words = (*KL, "train.exact=true", "train.precision=bf16", "train.steps=6")
    words += ("task.num_generations=16",)  # Two ranks then each sample a part.
    words += (f"data.train={save_records(tmp_path / 'long.jsonl', LONG_PROMPTS)}",)
    whole, here = grpo_run(tmp_path, *words), f"run.dir={tmp_path / 'run'}"
    with pytest.raises(IsotrainError, match="topped"):
        grpo_run(tmp_path, *words, here, *stop_after(tmp_path, 3))
    resumed = grpo_run(tmp_path, *words, here, "cluster.devices=2", "parallel.zero=3")
    digests = [[line["digest"] for line in read_metrics(run)] for run in (whole, resumed)]
    assert digests[0] == digests[1] and len(set(digests[0])) == 6
    assert rollouts(whole, 5) == rollouts(resumed, 5)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("raise", "KeyError"), ("hang", "no answer within task.timeout=1"), ("nan", "returned nan")],
)
def test_a_failing_reward_is_named_with_its_row_and_the_run_goes_on(
    tmp_path, monkeypatch, fault, message
):
    words = ("data.shuffle=false", "task.timeout=1", f"run.dir={tmp_path / 'run'}")
    monkeypatch.setenv("FAULT", fault)
    with pytest.raises(IsotrainError, match=message) as caught:
        grpo_run(tmp_path, *words, rewards=["fragile"])
    assert "reward fragile" in str(caught.value) and "prompts.jsonl, line 4" in str(caught.value)
    monkeypatch.delenv("FAULT")
    run = grpo_run(tmp_path, *words, rewards=["fragile"])
    assert [line["step"] for line in read_metrics(run)] == [1, 2, 3]


def test_a_run_knows_its_rewards_code(tmp_path, capsys, monkeypatch):
    words = grpo_words(tmp_path, "data.eval=0.3", f"run.dir={tmp_path / 'run'}")
    run = tiny_run(*words).dir
    (tmp_path / "mine.py").write_text((tmp_path / "mine.py").read_text().replace("/ 8", "/ 9"))
    with pytest.raises(IsotrainError, match="functions has changed"):
        tiny_run(*words)
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "another user"))
    assert "mine.py. Read it, and then add --trust" in refusal(capsys, "eval", run)


def test_another_samplers_completions_are_weighted_by_their_ratio(tmp_path):
    start = tiny_run("optimizer.lr=0.02", "train.steps=5").dir / "model"
    words = ("task.sampler=MINE:hotter", "task.max_completion_length=2", "train.steps=1")
    words += (f"model.name={start}", "model.pretrained=true")
    run = grpo_run(tmp_path, *words, "task.num_generations=8", rewards=["near"])
    model, lines, loss, ratios = load_model(start), rollouts(run, 1), 0, []
    for line in lines:
        ratios.append((log_probs(model, line).sum() - sum(line["logprobs"])).exp().item())
        loss -= 2 * line["advantage"] * (ratios[-1] if ratios[-1] <= 3 else 0)
    (metrics,) = read_metrics(run)
    assert metrics["loss"] == pytest.approx(loss / (2 * len(lines)), abs=1e-5)
    assert metrics["sampler_gap"] > 0.05 and min(ratios) < 0.9


def test_a_reward_model_scores_what_it_scored_in_training(tmp_path):
    from transformers import AutoModelForSequenceClassification

    pairs = save_records(
        tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    )
    judge = tiny_run("task=reward", f"data.train={pairs}", "data.eval=null").dir / "model"
    judge = shutil.copytree(judge, tmp_path / "judge")
    run = grpo_run(tmp_path, f"task.reward_funcs=[{judge}]", "train.steps=1")
    model, line = AutoModelForSequenceClassification.from_pretrained(judge), rollouts(run, 1)[0]
    ids = [*(line["prompt"] + line["completion"]).encode(), 258]
    assert line["reward"] == pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("task.reward_funcs=[MINE:absent]", "has no function or class absent"),
        ("task.reward_funcs=[exact]", "or one of exact_match, length, math, pattern"),
        ("task.reward_weights=[1,2]", "Give one for each"),
        ("task.max_completion_length=45", "line 1: its prompt and task.max_completion_length=45"),
        ("cluster.devices=2 parallel.pipeline=2", "cannot decode"),
    ],
)
def test_mistakes_are_refused_before_the_launch(tmp_path, words, message):
    with pytest.raises(IsotrainError, match=message) as caught:
        grpo_run(tmp_path, *words.split())
    assert caught.value.exit_status == 2


def test_a_student_learns_from_the_teacher_on_its_own_samples():
    teacher = tiny_run("optimizer.lr=0.02", "train.steps=5").dir / "model"
    words = ("task=distill", f"task.teacher={teacher}", "task.on_policy=true", "data.seq_len=48")
    words += ("task.max_completion_length=4", "train.steps=8", "optimizer.lr=0.01")
    first, *_, last = read_metrics(tiny_run(*words).dir)
    assert first["tokens"] == 7 * 4 and last["kl"] < first["kl"] / 2


@pytest.mark.parametrize("base", ["lora", "int8", "nf4"])
def test_adapters_are_sampled_with_and_the_base_stays_as_it_was(tmp_path, base):
    start = tiny_run("model.config.hidden_size=64", "model.config.intermediate_size=64").dir
    words = (f"model.name={start / 'model'}", "model.pretrained=true", "model.tokenizer=null")
    words += ("plugins.lora.enabled=true", f"plugins.{base}.enabled=true", "optimizer.lr=0.05")
    words += ("schedule=constant", "task.beta=0.01")
    model = load_model(grpo_run(tmp_path, *words, "train.steps=2") / "model")
    run = grpo_run(tmp_path, *words, "train.steps=3")
    first, _, third = read_metrics(run)
    assert first["kl"] == pytest.approx(0, abs=1e-6) and third["kl"] > 1e-3
    if base == "lora":  # The others export over the float base, which has other odds.
        for line in rollouts(run, 3):
            assert line["logprobs"] == pytest.approx(log_probs(model, line).tolist(), abs=1e-4)


def test_the_plan_counts_the_samplers_cache(tmp_path):
    words = grpo_words(tmp_path, *config_only(tmp_path / "model", **SIZES)[:1])
    cache = [
        plan_of([*words, f"task.num_generations={count}"])["sampling"]["activations"]
        for count in (4, 8)
    ]
    # 12 lines of 48 positions, each with a key and a value of 2 heads of 8 floats, in 2 layers
    least = 12 * 48 * 2 * 2 * 8 * 4 * 2
    assert least <= cache[0] <= 2 * least and cache[1] == 2 * cache[0]


def test_data_shows_a_prompt_as_it_is(capsys, tmp_path):
    file = save_records(tmp_path / "prompts.jsonl", [{"prompt": "how far", "answer": "12"}])
    assert main(["data", "recipe=grpo", f"data.train={file}", "data.eval=null"]) == 0
    assert "\nhow far⟦...⟧\n" in capsys.readouterr().out
