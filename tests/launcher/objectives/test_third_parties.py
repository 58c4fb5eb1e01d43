"""Tasks that are installed from outside the package: the manual's example, and a classifier."""

import json
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from isotrain import UserError, check_model_change
from isotrain.cli.main import main
from isotrain.compose.compose import compose
from isotrain.config.convert import load_saved
from isotrain.model.description import describe
from isotrain.preflight.probes.row_isolation import probe_model
from isotrain.runtime.runs.naming import default_run_dir
from isotrain.testing import LAYOUTS, check_layouts, tiny_run
from support.corpus import save_records
from support.faults import local_plugin
from support.plugin_packages import install, refusal, write
from support.reference import read_metrics

MANUAL = (Path(__file__).parents[3] / "docs" / "tasks.md").read_text()
PREFER, _ = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
PARITY = """
from dataclasses import replace
from isotrain import Row, Shape, Task

def encode(record, encoder):
    return Row(encoder.tokens(record["text"]), [record["label"]])

@dataclass(frozen=True)
class Parity(Task):
    aligned = False

    def model_class(self):
        from transformers import AutoModelForSequenceClassification

        return AutoModelForSequenceClassification

    def shapes(self):
        return [Shape("labelled text", ("text", "label"), encode)]

    def trial_row(self, row):
        return replace(row, labels=row.labels[:1] % 2)

    def loss(self, logits, batch, run):
        from torch.nn.functional import cross_entropy

        labels, chosen = batch.labels[:, 0], logits.argmax(1)
        loss = cross_entropy(logits.float(), labels, reduction="sum")
        return {"loss": loss, "found": (chosen * labels).sum(), "odd": labels.sum()}

    def metrics(self, sums, denominator):
        return {"recall": sums["found"] / max(1, sums["odd"])}
"""
PAIRS = [
    {"prompt": f"After {n}:", "chosen": f" {n + 1}" * (1 + n % 3), "rejected": " no" * (1 + n % 2)}
    for n in range(17)
]
NUMBERS = [{"text": str(7**n), "label": n % 2} for n in range(17)]
ZERO_3, TENSOR, PIPELINE = LAYOUTS[2:]


def data(folder, records):
    save_records(folder / "train.jsonl", records[:12])
    save_records(folder / "eval.jsonl", records[12:])
    return [f"data.train={folder}/train.jsonl", f"data.eval={folder}/eval.jsonl"]


@pytest.fixture
def prefer(monkeypatch, tmp_path):
    install(monkeypatch, tmp_path, "prefer", PREFER, member=("task", "Prefer"))
    return ["task=prefer", "task.beta=0.3", *data(tmp_path, PAIRS)]


@pytest.fixture
def parity(monkeypatch, tmp_path):
    install(monkeypatch, tmp_path, "parity", PARITY, member=("task", "Parity"))
    return ["task=parity", *data(tmp_path, NUMBERS)]


def printed_json(capsys, *arguments):
    capsys.readouterr()
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@torch.no_grad()
def margin(model, tokenizer, pair):
    """From transformers' own loss on each reply alone."""
    scores, start = [], len(tokenizer(pair["prompt"]).input_ids)
    for side in ("chosen", "rejected"):
        ids = [*tokenizer(pair["prompt"] + pair[side]).input_ids, tokenizer.eos_token_id]
        labels = [-100] * start + ids[start:]
        mean = model(torch.tensor([ids]), labels=torch.tensor([labels])).loss
        scores.append(-mean * (len(ids) - start))
    return 0.3 * (scores[0] - scores[1])


def test_its_options_are_keys(prefer):
    config = compose(prefer)
    assert config.task.beta == 0.3
    assert default_run_dir(compose([*prefer, "task.beta=1"])) != default_run_dir(config)
    assert "task.beta=0 is out of range" in refusal("task=prefer", "task.beta=0")
    assert "prefer" in refusal("task.beta=1")


@pytest.mark.slow
def test_it_trains_evaluates_and_resumes(prefer, capsys):
    run = tiny_run(*prefer)
    last = read_metrics(run.dir)[-1]
    assert run.summary["layout"]["loss"] == "chunked"
    assert load_saved(run.dir / "config.yaml").task == compose(prefer).task

    model = AutoModelForCausalLM.from_pretrained(run.dir / "model")
    tokenizer = AutoTokenizer.from_pretrained(run.dir / "model")
    margins = torch.stack([margin(model, tokenizer, pair) for pair in PAIRS[12:]])
    expected = {
        "eval_loss": -torch.nn.functional.logsigmoid(margins).mean().item(),
        "eval_accuracy": (margins > 0).float().mean().item(),
    }
    evaluated = printed_json(capsys, "eval", run.dir)
    for results in (last, evaluated):
        assert {key: results[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert "perplexity" not in evaluated

    with pytest.raises(UserError, match=r"task\.beta: 0\.3 -> 0\.5"):
        tiny_run(*prefer, f"run.dir={run.dir}", "task.beta=0.5")
    tiny_run(*prefer, f"run.dir={run.dir}", "train.steps=4")
    assert read_metrics(run.dir)[2] == last and "accuracy" in read_metrics(run.dir)[3]


@pytest.mark.slow
def test_its_metrics_are_those_of_the_global_batch(prefer):
    def accuracies(*layout):
        steps = read_metrics(tiny_run(*prefer, *layout).dir)
        return [*(step["accuracy"] for step in steps), steps[-1]["eval_accuracy"]]

    alone = accuracies()
    assert 0 < min(alone) < 1
    assert accuracies("cluster.devices=4", "parallel.pipeline=2", "train.micro_batch=1") == alone


@pytest.mark.slow
@pytest.mark.parametrize("task", ["prefer", "parity"])
def test_it_matches_the_plain_loop_on_other_layouts(task, request):
    layouts = [ZERO_3, TENSOR, PIPELINE]
    results = check_layouts(*request.getfixturevalue(task), layouts=layouts)
    assert results == dict.fromkeys(layouts, "matches")


@pytest.mark.slow
@pytest.mark.parametrize(("task", "loss"), [("prefer", "chunked"), ("parity", "task")])
def test_it_is_planned(task, loss, request, capsys):
    overrides = request.getfixturevalue(task)
    assert f'"loss": "{loss}"' in json.dumps(printed_json(capsys, "plan", *overrides))
    assert tiny_run(*overrides, "train.micro_batch=auto").summary["steps"] == 3


@pytest.mark.slow
def test_what_it_cannot_use_is_refused(prefer, tmp_path):
    own_loss = local_plugin(tmp_path, "own", "@hookimpl\ndef compute_loss(logits): return logits")
    text = write(tmp_path / "notes.txt", "Some text.")
    for overrides, message in [
        (prefer[2:], "fit no known shape"),  # `auto` does not choose it
        ([*prefer, f"data.train={text}"], r"task=prefer needs records of prompt \+ chosen"),
        ([*prefer, "data.pack=true"], r"data\.pack=false"),
        ([*prefer, *own_loss], "task=prefer and the plugin own both compute the loss"),
    ]:
        with pytest.raises(UserError, match=message):
            tiny_run(*overrides)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_a_task_with_another_model_class_exports_it(parity, model_type, capsys):
    run = tiny_run(*parity, f"model.config.model_type={model_type}")
    classify = pipeline("text-classification", run.dir / "model", top_k=None)
    odd, losses = [], []
    for record in NUMBERS[12:]:
        scores = {entry["label"]: entry["score"] for entry in classify(record["text"])[0]}
        losses.append(-torch.tensor(scores[f"LABEL_{record['label']}"]).log().item())
        if record["label"] == 1:
            odd.append(scores["LABEL_1"] > 0.5)
    results = printed_json(capsys, "eval", run.dir)
    assert results["eval_loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-4)
    assert results["eval_recall"] == sum(odd) / len(odd)

    assert main(["generate", str(run.dir), "--prompt=7"]) == 2
    assert "task=parity writes no text" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run.sample=7", r"writes no text\. Set run\.sample=null"),
        ("train.loss=chunked", "task=parity computes the loss"),
        ("data.pack=true", r"Use data\.pack=false"),
        ("model.config.model_type=cohere", "needs an AutoModelForSequenceClassification"),
    ],
)
def test_what_a_classifier_cannot_use_is_refused(parity, override, message):
    with pytest.raises(UserError, match=message):
        tiny_run(*parity, override)


def test_a_fast_path_can_be_tried_on_a_classifier(parity):
    config = compose(parity)
    probe = probe_model(describe(config.model, config.task))
    assert check_model_change("nothing", probe, lambda model: None, torch.device("cpu")).ok
    changed = check_model_change(
        "doubled", probe, lambda model: model.score.weight.data.mul_(2), torch.device("cpu")
    )
    assert not changed.ok and "from the plain path's" in changed.detail
