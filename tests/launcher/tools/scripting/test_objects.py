"""`isotrain.train` on a script's own objects, and the run that it returns."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import Dataset

import isotrain
from isotrain.testing import tiny_run
from support.adapting import command, refusal
from support.corpus import save_records
from support.reference import load_model

pytestmark = pytest.mark.slow

RECORDS = [{"prompt": f"{n} +", "completion": f" {n + 1}"} for n in range(8)]
SHORT = {"train.steps": 2, "train.global_batch": 4, "cluster.threads": 1, "optimizer.lr": 0.01}
SCRIPT = """
import sys
from dataclasses import dataclass
import torch, isotrain, helper

@dataclass(frozen=True)
class Scaled(isotrain.Task):
    power: int = isotrain.option(1, "Of the factor.")

    def loss_from_scores(self, scores):
        return {"loss": -scores.log_probs.sum() * helper.FACTOR**self.power}

class Counter:
    @isotrain.hookimpl
    def after_step(self, metrics):
        metrics["seen"] = len(WORDS)

WORDS = {"a", "b", "c"}
words = [f"model.name={sys.argv[1]}", "train.steps=2", "cluster.devices=2", *sys.argv[2:]]
run = isotrain.train(words, data=["one two"] * 4, task=Scaled(power=2), plugins=[Counter()])
print(run.dir, run.metrics[0]["seen"], run.metrics[0]["loss"])
"""


@pytest.fixture(scope="module")
def base():
    return tiny_run().dir / "model"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_kind_of_table_trains_as_the_file_does(base):
    frame = pd.DataFrame(RECORDS, index=range(9, 1, -1)).assign(note=np.nan)
    tables = [save_records(Path("a.jsonl"), RECORDS), RECORDS, frame, Dataset.from_list(RECORDS)]
    hidden = Dataset.from_list([{key: text[::-1] for key, text in r.items()} for r in RECORDS])
    hidden.set_transform(lambda batch: {k: [text[::-1] for text in v] for k, v in batch.items()})
    tables.append(hidden)
    runs = [isotrain.train(SHORT, model=base, data=table) for table in tables]
    assert len({run.summary["loss"] for run in runs}) == 1


def test_a_model_object_trains_generates_evaluates_and_exports(base, capsys):
    model = load_model(base)
    model.lm_head.weight.data *= 2
    model.model.norm.requires_grad_(False)
    given = {"model": model, "data": RECORDS, "eval_data": {"few": RECORDS[:2]}}
    run = isotrain.train(SHORT, **given)
    assert isotrain.train(SHORT, **given).dir == run.dir
    assert "finished, after 2 steps" in capsys.readouterr().out

    moved, state = isotrain.open_run(shutil.move(run.dir, "moved")), torch.get_rng_state()
    assert moved.evaluate()["eval_loss/few"] == pytest.approx(run.summary["eval_loss"])
    exported = load_model(moved.export("out"))
    assert exported.model.norm.weight.equal(model.model.norm.weight)
    assert exported.lm_head.weight.norm() > 1.5 * load_model(base).lm_head.weight.norm()
    torch.set_rng_state(state)
    (line,) = command(capsys, "generate", "out", "--prompt", "3 +", "--max-tokens", 4)
    torch.set_rng_state(state)
    assert moved.generate(["3 +"], max_tokens=4) == [line["text"]]
    assert moved.generate([{"prompt": "3 +"}], max_tokens=4) == [moved.generate("3 +", 4)]
    assert torch.get_rng_state().equal(state)
    model.lm_head.weight.data *= 2
    with pytest.raises(isotrain.UserError, match=r"model\.name"):
        isotrain.train(SHORT | {"run.dir": "moved"}, **given)
    assert len(list(Path("moved/inputs").glob("model-*"))) == 1


def test_a_script_resumes_in_a_new_process_and_an_edit_is_noticed(base, capsys, monkeypatch):
    def run_script(*words):
        script = [sys.executable, "-B", "script.py", base, *words]
        return subprocess.run(script, capture_output=True, text=True)

    Path("script.py").write_text(SCRIPT)
    Path("helper.py").write_text("FACTOR = 3\n")
    first = run_script()
    assert first.returncode == 0, first.stderr
    folder, seen, loss = first.stdout.splitlines()[-1].split()
    (plain,) = command(capsys, "eval", base, f"data.eval={next(Path(folder).glob('inputs/data*'))}")
    assert (seen, float(loss)) == ("3", pytest.approx(9 * plain["eval_loss"], rel=1e-4))
    Path("script.py").write_text("# A comment moves every line.\n" + SCRIPT)
    assert "This run is finished" in run_script().stdout
    Path("helper.py").write_text("FACTOR = 4\n")
    assert "another meaning" in run_script(f"run.dir={folder}").stderr

    Path("helper.py").unlink()
    assert command(capsys, "generate", folder, "--prompt", "one", "--max-tokens", 1)
    monkeypatch.setenv("ISOTRAIN_CACHE", str(Path("another user").absolute()))
    with pytest.raises(isotrain.UserError, match="trust=True"):
        isotrain.open_run(folder).generate("one")


def test_a_reward_and_a_metric_may_be_functions(base):
    def lengths(completions):
        return [len(text) for text in completions]

    options = {"task": "grpo", "task.max_completion_length": 3, "data.seq_len": 16}
    run = isotrain.train(SHORT | options, model=base, data=RECORDS, rewards=[lengths])
    assert 0 < run.metrics[0]["reward/lengths"] <= 3

    def pairs(texts, references):
        return len(references)

    options = {"eval.metrics": [pairs], "eval.max_tokens": 2}
    run = isotrain.train(SHORT | options, model=base, data=RECORDS, eval_data=RECORDS[:3])
    assert run.metrics[-1]["eval_pairs"] == 3


def test_what_cannot_travel_is_refused(base):
    import threading

    @dataclass(frozen=True)
    class Locked(isotrain.Task):
        lock = threading.Lock()

    with pytest.raises(isotrain.UserError, match="Locked cannot be sent to the ranks"):
        isotrain.train(model=base, data=RECORDS, task=Locked)
    weights = torch.ones(2, device="meta")
    with pytest.raises(isotrain.UserError, match="holds a tensor on meta"):
        isotrain.train(model=base, data=RECORDS, rewards=[lambda completions: weights])
    with pytest.raises(isotrain.UserError, match="may have no end"):
        isotrain.train(model=base, data=iter(RECORDS))
    with pytest.raises(isotrain.UserError, match="own models"):
        isotrain.train(model=torch.nn.Linear(1, 1), data=RECORDS)
    assert not Path("runs").exists()


def test_a_task_and_an_optimizer_may_be_files(capsys):
    Path("mine.py").write_text(
        "from dataclasses import dataclass\nimport isotrain, torch\n"
        "@dataclass(frozen=True)\nclass Twice(isotrain.Task):\n"
        "    def loss_from_scores(self, scores):\n"
        "        return {'loss': -2 * scores.log_probs.sum()}\n"
        "@dataclass(frozen=True)\nclass Plain(isotrain.Optimizer):\n"
        "    def build(self, groups):\n"
        "        return torch.optim.SGD(groups, self.lr)\n"
    )
    words = ("task=mine.py", "optimizer=mine.py:Plain", "cluster.devices=2", "run.dir=run")
    run, usual = tiny_run(*words), tiny_run("train.steps=1")
    assert run.metrics[0]["loss"] == pytest.approx(2 * usual.metrics[0]["loss"])
    (causal,) = command(capsys, "eval", "run", "task=causal")
    assert 2 * causal["eval_loss"] == pytest.approx(run.summary["eval_loss"])
    (before,) = command(capsys, "eval", "run", "--step", 0)
    assert before["step"] == 0 and before["eval_loss"] > run.summary["eval_loss"]
    Path("mine.py").write_text(Path("mine.py").read_text().replace("-2", "-3"))
    with pytest.raises(isotrain.UserError, match=r"code of task=mine\.py has changed"):
        tiny_run(*words)
    assert "code of task=mine.py has changed" in refusal(capsys, "eval", "run")
