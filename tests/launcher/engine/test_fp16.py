"""The fp16 path, with its loss scale. Only a GPU makes it fast, but a CPU can check its sums."""

import pytest

from support.faults import ALLOW_FP16, local_plugin
from support.reference import assert_follows
from support.splits import layout, meanings_in, reference, train

pytestmark = pytest.mark.slow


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
