"""Run folders of every released format must resume and export. Never change or rewrite one.

Each holds `run/`, stopped at step 3 of 6, the `chats.jsonl` that it trains on, and the metrics of
the same run left uninterrupted. `python tests/stored_runs/test_stored_runs.py format-N` adds one.
`format-1-chats` is from `model.rules=1`, on a model and chats that later rules read otherwise.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import isotrain
from isotrain.checkpoint.catalog import FORMAT_VERSION
from isotrain.cli.main import main

HERE = Path(__file__).parent
STORED = sorted(HERE.glob("format-*"))


def metrics(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_current_format_is_stored():
    assert HERE / f"format-{FORMAT_VERSION}" in STORED


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_run_exports_and_resumes(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    assert main(["export", "run", "exported"]) == 0
    layout = ["cluster.devices=1", "parallel.tensor=1", "parallel.zero=0"]
    isotrain.train(["recipe=run/config.yaml", "run.dir=run", *layout])

    resumed, expected = metrics(Path("run/metrics.jsonl")), metrics(Path("uninterrupted.jsonl"))
    assert resumed[:3] == metrics(stored / "run" / "metrics.jsonl"), "it must not start over"
    for key in ("step", "tokens", "lr", "loss", "grad_norm", "eval_loss"):
        assert [line.get(key, 0) for line in resumed] == pytest.approx(
            [line.get(key, 0) for line in expected], rel=1e-4
        )


@pytest.mark.parametrize("key", ["task", "data.task"])
def test_a_stored_run_resumes_under_either_spelling_of_its_task(key, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "format-1", tmp_path / "copy"))
    layout = ["cluster.devices=1", "parallel.tensor=1", "parallel.zero=0"]
    isotrain.train(["recipe=run/config.yaml", "run.dir=run", f"{key}=causal", *layout])
    resumed = metrics(Path("run/metrics.jsonl"))
    assert len(resumed) == 6 and resumed[:3] == metrics(HERE / "format-1/run/metrics.jsonl")


def store(folder):
    folder.mkdir()
    os.chdir(folder)
    with Path("chats.jsonl").open("w") as file:
        for count in range(1, 15):
            answer = " ".join(map(str, range(1, count + 1)))
            print(json.dumps({"prompt": f"Count to {count}: ", "completion": answer}), file=file)
    sizes = "hidden_size:16,intermediate_size:24,num_hidden_layers:1,num_attention_heads:2"
    run = [f"model.config={{{sizes}}}", "data.train=chats.jsonl", "data.eval=0.2"]
    run += ["train.global_batch=5", "schedule.warmup_steps=2", "schedule.decay_steps=6"]
    run += ["eval.every=3", "run.sample=null", "run.tensorboard=false"]
    isotrain.train([*run, "train.steps=6", "run.dir=whole"])
    Path("whole/metrics.jsonl").rename("uninterrupted.jsonl")
    # Both kinds of piece: tensor-parallel cuts, and ZeRO's ranges within them.
    layout = ["cluster.devices=4", "parallel.tensor=2", "parallel.zero=1"]
    isotrain.train([*run, *layout, "train.steps=3", "run.dir=run"])
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("  steps: 3\n", "  steps: 6\n"))
    Path("run/summary.json").unlink()
    for leftover in ("whole", "run/model", "run/logs"):
        shutil.rmtree(leftover)


if __name__ == "__main__":
    store(HERE / sys.argv[1])
