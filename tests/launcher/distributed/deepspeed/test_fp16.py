"""The fp16 path, with its loss scale."""

import pytest
import torch

from support.faults import local_plugin
from support.reference import assert_follows
from support.splits import layout, meanings_in, reference, train

pytestmark = pytest.mark.gpu

REPORT_SCALE = """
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
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    meaning = meanings_in(tmp_path)("tied").but(lr=0.1, steps=2)
    plugin = local_plugin(tmp_path, "half", REPORT_SCALE)
    overflowing = ["train.precision=fp16", "deepspeed.fp16.initial_scale_power=20"]
    run = train(meaning, tmp_path / "run", *split, *plugin, *overflowing)
    assert 1 < run.summary["plugins"]["half"]["scale"] < 2**20
    assert_follows(run.dir, reference(meaning), loss=2e-3, norm=5e-3, weights=1e-3)
