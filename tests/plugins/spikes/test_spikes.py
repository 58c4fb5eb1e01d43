"""A spike's step changes nothing, on any layout."""

import json

import pytest
import torch

from isotrain.testing import check_layouts
from support.adapting import tiny_meaning, train
from support.faults import local_plugin
from support.reference import curve_of, read_metrics

pytestmark = pytest.mark.slow

SPIKE = """
    ALLOWS_FAST_PATHS = True

    @hookimpl
    def loss_denominator(tokens, run):
        return tokens / 30 if run.step == 2 and torch.is_grad_enabled() else tokens
"""
ON = "plugins.spikes.enabled=true plugins.spikes.window=2"
TWO = "cluster.devices=2"


@pytest.mark.parametrize(
    "layout",
    [
        "",
        "train.precision=bf16",
        f"train.exact=true {TWO} parallel.zero=3",
        f"{TWO} parallel.zero=3 optimizer=adamw_8bit",
        f"{TWO} parallel.pipeline=2 train.precision=bf16",
        pytest.param("train.precision=fp16 parallel.zero=2", marks=pytest.mark.gpu),
    ],
)
def test_the_weights_stay_across_a_resume(tmp_path, layout):
    meaning = tiny_meaning(tmp_path).but(optimizer="adamw", lr=1e-3, global_batch=4)
    words = (ON, layout, *local_plugin(tmp_path, "spike", SPIKE, "MEANING"))
    before = curve_of(train(meaning.but(steps=2), tmp_path / "run", *words).dir).weights
    run = train(meaning.but(steps=3), tmp_path / "run", *words)
    torch.testing.assert_close(curve_of(run.dir).weights, before, atol=0, rtol=0)
    rows = read_metrics(run.dir)[2]["skipped_rows"]
    assert [row.rpartition(" ")[2] for row in rows] == ["9", "10", "11", "12"]
    assert [found["step"] for found in run.summary["plugins"]["spikes"]["latest"]] == [3]
    assert json.dumps(read_metrics(run.dir)).count('"skipped"') == 1


def test_the_steps_after_it_follow_the_plain_loop(tmp_path):
    words = (*ON.split(), "data.eval=null", *local_plugin(tmp_path, "spike", SPIKE, "MEANING"))
    layout = f"{TWO} parallel.zero=2"
    assert check_layouts(*words, layouts=[layout]) == {layout: "matches"}
