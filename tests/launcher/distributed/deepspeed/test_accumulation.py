"""16-bit gradients add up in fp32, so their sum does not depend on the number of micro-batches."""

import pytest
import torch

from support.reference import Meaning, read_metrics
from support.splits import layout, train
from support.tiny import make_rows, save_model, save_rows

pytestmark = pytest.mark.slow

# Added in bf16, equal terms stop counting at 256 of them, and fall short well before.
ROWS = 192
STOCK = "plugins.deferred_reduce.enabled=false"
OVERLAP = "deepspeed.zero_optimization.overlap_comm=true"
LAYOUTS = {
    "zero0": layout(),
    "zero1": layout(zero=1),
    "zero1-overlap": [*layout(zero=1), OVERLAP],
    "zero1-offload": layout(zero=1, offload="optimizer"),
    "zero2": layout(zero=2),
    "zero2-offload": [*layout(data=2, zero=2, offload="optimizer"), STOCK],
    "zero2-deferred": layout(data=2, zero=2),
    "zero3": layout(zero=3),
    "zero3-offload": layout(zero=3, offload="all"),
    "pipeline": layout(pipeline=2),
    "pipeline-zero1": layout(pipeline=2, zero=1),
    "pipeline-deferred": layout(pipeline=2, data=2, zero=1),
}


@pytest.fixture(scope="module")
def meaning(tmp_path_factory):
    """Every row is the same, so the mean gradient is that of one row."""
    folder = tmp_path_factory.mktemp("accumulation")
    model = save_model(folder / "model", tie_word_embeddings=True)
    data = save_rows(folder / "rows.jsonl", make_rows(1, shortest=6, longest=6) * 2 * ROWS)
    return Meaning(model, data, steps=1, optimizer="sgd", lr=0.1)


def norm(meaning, folder, rows, *overrides):
    run = train(meaning.but(global_batch=rows), folder, "train.micro_batch=1", *overrides)
    return read_metrics(run.dir)[0]["grad_norm"]


@pytest.fixture(scope="module")
def one_row(meaning, tmp_path_factory):
    return norm(meaning, tmp_path_factory.mktemp("one"), 1, "train.precision=fp32")


@pytest.mark.parametrize("name", LAYOUTS)
def test_many_bf16_micro_batches_give_the_gradient_of_one(meaning, one_row, tmp_path, name):
    rows = ROWS * (2 if STOCK in LAYOUTS[name] or "deferred" in name else 1)
    found = norm(meaning, tmp_path, rows, "train.precision=bf16", *LAYOUTS[name])
    assert found == pytest.approx(one_row, rel=5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["zero0", "zero2", "pipeline"])
def test_so_do_fp16_ones(meaning, one_row, tmp_path, name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    half = ["train.precision=fp16", "deepspeed.fp16.initial_scale_power=10"]
    found = norm(meaning, tmp_path / "run", ROWS, *half, *LAYOUTS[name])
    assert found == pytest.approx(one_row, rel=7e-4)
