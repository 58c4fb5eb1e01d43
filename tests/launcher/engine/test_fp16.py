"""The fp16 path, with its loss scale. Only a GPU makes it fast, but a CPU can check its sums."""

import pytest

from support.faults import local_plugin
from support.reference import assert_follows
from support.splits import layout, meanings_in, reference, train

ALLOW_FP16 = """
@hookimpl
def configure_deepspeed(settings, run):
    from deepspeed.accelerator import get_accelerator

    get_accelerator().is_fp16_supported = lambda: True
    settings["fp16"] = {"enabled": True, "initial_scale_power": 20}  # it must overflow, and fall

@hookimpl
def transform_model(run):
    object.__setattr__(run.config.train, "precision", "fp16" if run.purpose == "train" else "fp32")

@hookimpl
def report(run):
    return {"scale": run.engine.state.loss_scaler.cur_scale}
"""


@pytest.mark.parametrize(
    "split",
    [layout(tensor=2), layout(pipeline=2), layout(pipeline=2, zero=1)],
    ids=["tensor", "pipeline", "pipeline-zero1"],
)
def test_fp16_follows_the_plain_loop(tmp_path, split):
    meaning = meanings_in(tmp_path)("tied").but(lr=0.1, steps=2)
    plugin = local_plugin(tmp_path, "half", ALLOW_FP16)
    run = train(meaning, tmp_path / "run", *split, *plugin)
    assert 1 < run.summary["plugins"]["half"]["scale"] < 2**20
    assert_follows(run.dir, reference(meaning), loss=2e-3, norm=5e-3, weights=1e-3)
