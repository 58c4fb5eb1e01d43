"""The manual's task trains on rows that it makes from the current weights."""

import json
import re
from pathlib import Path

import pytest
import torch

from isotrain.support.errors import IsotrainError
from isotrain.testing import LAYOUTS, check_layouts, tiny_run
from support.adapting import command
from support.corpus import save_records
from support.faults import stop_after
from support.plugin_packages import install, refusal
from support.reference import load_model, read_metrics

MANUAL = (Path(__file__).parents[3] / "docs" / "tasks.md").read_text()
(SOURCE,) = (
    block for block in re.findall(r"```python\n(.*?)```", MANUAL, re.S) if "rollout" in block
)
ON = ("task=reinforce", "data.seq_len=48")


@pytest.fixture
def reinforce(tmp_path, monkeypatch):
    def installed(*changes):
        source = SOURCE
        for old, new in changes:
            assert old in source
            source = source.replace(old, new)
        install(monkeypatch, tmp_path, "reinforce", source, member=("task", "Reinforce"))

    return installed


def test_it_is_short_and_uses_only_the_public_api():
    assert len(SOURCE.splitlines()) < 40 and "isotrain." not in SOURCE


@pytest.mark.parametrize("words", ["cluster.devices=2 parallel.pipeline=2", "data.pack=true"])
def test_what_cannot_sample_is_refused(reinforce, words):
    reinforce()
    assert "makes its rows from the current weights" in refusal(*ON, *words.split())


@pytest.mark.slow
def test_its_reward_rises_and_eval_repeats_the_runs_own(reinforce, capsys):
    reinforce()
    run = tiny_run(*ON, "train.steps=25", "optimizer.lr=1e-2", "schedule=constant").dir
    first, *_, last = read_metrics(run)
    assert first["reward"] < 0.1 and last["reward"] > 0.5 and last["eval_reward"] > 0.5
    assert command(capsys, "eval", run)[0]["eval_reward"] == pytest.approx(last["eval_reward"])


@pytest.mark.slow
def test_each_step_samples_from_the_weights_that_the_step_before_left(reinforce, tmp_path):
    log = f"print(group[0].prompt_ids + group[0].token_ids, file=open('{tmp_path}/sampled', 'a'))"
    reinforce(
        ("max_tokens=8", "max_tokens=1, temperature=0"),
        (
            "            mean =",
            f"            {log}\n            mean =",
        ),
        ("reward - mean, reward", "-1.0, reward"),
    )
    data = save_records(tmp_path / "a.jsonl", [{"prompt": "1 2", "completion": " 3"}])
    words = (*ON, f"data.train={data}", "optimizer.lr=0.1", "schedule=constant")
    models = [load_model(tiny_run(*words, f"train.steps={n}").dir / "model") for n in (1, 2, 3)]
    first, *later = list(map(json.loads, (tmp_path / "sampled").read_text().splitlines()))[-3:]
    expected = [
        int(model(torch.tensor([first[:-1]])).logits[0, -1].argmax()) for model in models[:2]
    ]
    assert [ids[-1] for ids in later] == expected and expected[0] != first[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "layouts", [LAYOUTS[2:4], pytest.param(LAYOUTS[1:2], marks=pytest.mark.gpu)]
)
def test_layouts_follow_the_plain_loop(reinforce, layouts):
    reinforce()
    assert check_layouts(*ON, layouts=layouts) == dict.fromkeys(layouts, "matches")


@pytest.mark.slow
def test_an_exact_run_goes_on_with_the_same_bits_on_another_layout(reinforce, tmp_path):
    reinforce()
    words = (*ON, "train.exact=true", "train.steps=4")
    whole, here = tiny_run(*words).dir, f"run.dir={tmp_path / 'run'}"
    with pytest.raises(IsotrainError, match="topped"):
        tiny_run(*words, here, *stop_after(tmp_path, 2))
    resumed = tiny_run(*words, here, "cluster.devices=2", "parallel.zero=3").dir
    digests = [[line["digest"] for line in read_metrics(run)] for run in (whole, resumed)]
    assert digests[0] == digests[1] and len(set(digests[0])) == 4


@pytest.mark.slow
def test_a_step_may_make_no_rows_but_not_more_than_it_declares(reinforce, tmp_path):
    reinforce(("        return made", "        return [made, [], made + made][policy.run.step]"))
    with pytest.raises(IsotrainError, match="at most rollouts_per_row=4 rows for each of the 7"):
        tiny_run(*ON, "cluster.devices=2", f"run.dir={tmp_path / 'run'}")
    assert [line["tokens"] > 0 for line in read_metrics(tmp_path / "run")] == [True, False]
