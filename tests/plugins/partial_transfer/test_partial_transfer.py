import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import isotrain
from isotrain.compose.compose import compose
from isotrain_plugins.partial_transfer import stand_down
from isotrain_plugins.partial_transfer.slices import slice_of
from support.faults import local_plugin
from support.reference import assert_follows, assert_identical
from support.splits import layout, meanings_in, reference, train

BOTH = layout(pipeline=2, tensor=2)
CHECKED = "plugins.partial_transfer.check_equal=true"


@pytest.fixture(scope="module")
def meaning(tmp_path_factory):
    return meanings_in(tmp_path_factory.mktemp("inputs"))("qwen2")


@given(st.lists(st.integers(1, 7), min_size=1, max_size=3), st.integers(1, 9))
def test_slices_are_equally_long_and_make_up_the_tensor(shape, ranks):
    tensor = torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape).transpose(0, -1)
    slices = torch.stack([slice_of(tensor, rank, ranks) for rank in range(ranks)]).flatten()
    assert torch.equal(slices[: tensor.numel()].view(tensor.shape), tensor)
    assert len(slices) - tensor.numel() < ranks


def test_offsets_are_right_past_two_to_the_31():
    # Only the pages that are touched take memory.
    ranks, length = 4096, 2**19 + 1000
    tensor = torch.empty(ranks * length - 5, dtype=torch.uint8)
    start = (ranks - 1) * length
    assert start > 2**31
    tensor[start - 1], tensor[start], tensor[-1] = 1, 2, 3
    assert slice_of(tensor, ranks - 2, ranks)[-1] == 1
    last = slice_of(tensor, ranks - 1, ranks)
    assert (len(last), last[0], last[-6:].tolist()) == (length, 2, [3, 0, 0, 0, 0, 0])


@pytest.mark.slow
def test_it_halves_the_bytes_and_changes_no_bit(meaning, tmp_path):
    on = train(meaning, tmp_path / "on", *BOTH, "train.micro_batch=1", CHECKED)
    off = "plugins.partial_transfer.enabled=false"
    whole = train(meaning, tmp_path / "off", *BOTH, "train.micro_batch=1", off)
    assert_follows(on.dir, reference(meaning))
    assert_identical(on.dir, whole.dir)
    assert "partial_transfer" not in whole.summary["plugins"]

    rows = [json.loads(line) for line in meaning.data.read_text().splitlines()]
    sizes = [33 * len(row["input_ids"]) for row in rows + rows[:7]]
    assert any(size % 2 for size in sizes)
    per_element = 2 * 2 * 4  # ranks, directions, bytes
    sent, unsliced = per_element * sum(-(-size // 2) for size in sizes), per_element * sum(sizes)
    report = on.summary["plugins"]["partial_transfer"]
    assert (report["bytes_sent"], report["bytes_saved"]) == (sent, unsliced - sent)
    assert report["baseline"]["bytes_sent"] == unsliced


@pytest.mark.slow
def test_the_check_finds_ranks_that_differ(meaning, tmp_path):
    body = """
        @hookimpl
        def transform_model(model, run):
            model.model.layers[0].register_forward_hook(lambda *call: call[-1] + 1e-3 * run.rank)
    """
    with pytest.raises(isotrain.IsotrainError, match=r"partial_transfer found .* ranks disagree"):
        train(meaning, tmp_path / "run", *BOTH, CHECKED, *local_plugin(tmp_path, "skew", body))


@pytest.mark.parametrize(
    ("split", "reason"),
    [
        ({"pipeline": 2}, "needs both"),
        ({"tensor": 2}, "needs both"),
        ({"pipeline": 2, "tensor": 2, "sequence": True}, "hold different positions"),
    ],
)
def test_it_stands_down_where_it_would_be_useless_or_wrong(split, reason):
    assert reason in stand_down(compose(layout(**split)))


def test_insisting_under_sequence_parallelism_is_refused(meaning, tmp_path):
    split = layout(pipeline=2, tensor=2, sequence=True)
    with pytest.raises(isotrain.UserError, match=r"enabled=true cannot work.*different positions"):
        train(meaning, tmp_path, *split, "plugins.partial_transfer.enabled=true")
