"""8-bit Adam's blocks are those of the whole parameter on every layout."""

import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from isotrain import RunStopped
from isotrain.model.parameter_shard import Cut
from isotrain.testing import LAYOUTS, check_layouts, tiny_run
from isotrain.training.checkpoint.catalog import checkpoint_at
from isotrain.training.checkpoint.reader import CheckpointReader
from isotrain_plugins.optimizers.blocks import BLOCK, Blocks
from support.faults import stop_after

_, _, ZERO_3, TENSOR, PIPELINE = LAYOUTS
THREE = "cluster.devices=3 parallel.zero=2"
# The rows of down_proj are no whole number of blocks, so a tensor split cuts those at their ends.
JOB = [
    "optimizer=adamw_8bit",
    "optimizer.weight_decay=0.1",
    "model.config.intermediate_size=1100",
    "model.config.tie_word_embeddings=true",
]


@settings(derandomize=True, deadline=None)
@given(st.data(), st.sampled_from([(7, 100), (4, 1024), (1000,), (3, 2, 300), (5, 1500)]))
def test_every_element_is_given_its_block(data, shape):
    dim = data.draw(st.sampled_from([None, *range(len(shape))]))
    cut = None if dim is None else Cut(dim, shape[dim] // 2, shape[dim])
    places = torch.arange(math.prod(shape)).view(shape)
    places = (cut.of(places) if cut else places).flatten()
    start = data.draw(st.integers(0, len(places) - 1))
    stop = data.draw(st.just(len(places)) | st.integers(start + 1, len(places)))
    local = SimpleNamespace(shape=shape, cut=cut)
    blocks = Blocks.of(SimpleNamespace(local=local, start=start, stop=stop))

    in_shard, found = places[start:stop], torch.full([stop - start], -1)
    if isinstance(blocks.whole, slice):
        whole = torch.arange(stop - start)[blocks.whole]
    else:
        whole = (blocks.whole[:, None] + torch.arange(BLOCK)).flatten()
    found[whole] = blocks.whole_numbers.repeat_interleave(BLOCK)[: len(whole)]
    found[blocks.rest] = blocks.rest_numbers
    assert torch.equal(found, in_shard // BLOCK) and len(whole) + len(blocks.rest) == len(in_shard)
    everywhere = torch.arange(math.prod(shape)) // BLOCK
    assert torch.isin(everywhere, blocks.whole_numbers).sum() == len(whole)


def test_only_the_blocks_at_the_ends_of_a_row_are_cut():
    """Qwen3-32B's down_proj on eight ranks has twelve and a half blocks in each row."""
    local = SimpleNamespace(shape=(5120, 25600), cut=Cut(1, 3200, 6400))
    blocks = Blocks.of(SimpleNamespace(local=local, start=0, stop=5120 * 3200))
    assert (len(blocks.whole), len(blocks.rest)) == (5120 * 12, 5120 * 128)


@pytest.mark.slow
def test_each_layout_follows_bitsandbytes_on_whole_parameters():
    layouts = [f"{THREE} parallel.offload=optimizer", ZERO_3, TENSOR, PIPELINE]
    assert set(check_layouts(*JOB, layouts=layouts).values()) == {"matches"}


@pytest.mark.slow
def test_a_checkpoint_keeps_the_codes_for_another_layout(tmp_path):
    words = (*JOB, "train.steps=4", "checkpoint.every=2")
    whole, folder = tiny_run(*words).dir, f"run.dir={tmp_path / 'run'}"
    with pytest.raises(RunStopped):
        tiny_run(*words, *TENSOR.split(), folder, *stop_after(tmp_path, 2))
    moved = tiny_run(*words, *THREE.split(), folder).dir
    name = "model.layers.1.mlp.down_proj.weight"
    for step in (2, 4):
        resumed, expected = (CheckpointReader(checkpoint_at(run, step)) for run in (moved, whole))
        assert expected.whole(name, "state2").dtype == torch.uint8
        for key in ("state1", "state2"):
            assert (resumed.whole(name, key) == expected.whole(name, key)).double().mean() > 0.995
        torch.testing.assert_close(resumed.scales(), expected.scales(), rtol=1e-2, atol=1e-12)


@pytest.mark.gpu
def test_it_follows_bitsandbytes_on_a_gpu():
    layouts = ["parallel.zero=2", *([TENSOR] if torch.cuda.device_count() > 1 else [])]
    assert set(check_layouts(*JOB, layouts=layouts).values()) == {"matches"}
