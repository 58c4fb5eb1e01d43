"""An example gets what it would get alone, also where a model acts by the length of a row."""

import pytest

from isotrain import UserError
from isotrain.testing import check_layouts
from support.adapting import tiny_meaning, train
from support.reference import assert_follows, load_model, mean_loss, plain_loop, read_metrics
from support.tiny import make_rows, save_rows

pytestmark = pytest.mark.slow

LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4}
LONGROPE |= {"long_factor": [1.0, 4.0, 16.0, 32.0]}
LLAMA4 = {"intermediate_size_mlp": 48, "num_local_experts": 2, "no_rope_layer_interval": 2}
LLAMA4 |= {"attention_chunk_size": 32, "floor_scale": 32, "initializer_range": 0.2}
PADDED = "train.micro_batch=7 plugins.unpad.enabled=false"


@pytest.mark.parametrize(
    "layout", [PADDED, "train.micro_batch=7", f"{PADDED} cluster.devices=2 parallel.pipeline=2"]
)
def test_a_long_row_leaves_its_neighbours_their_short_factors(tmp_path, layout):
    rope = {"rope_parameters": dict(LONGROPE), "original_max_position_embeddings": 14}
    meaning = tiny_meaning(tmp_path, "phi3", initializer_range=0.2, **rope).but(lr=0.05)
    assert_follows(train(meaning, tmp_path / "run", layout).dir, plain_loop(meaning))


def test_dynamic_scaling_forgets_the_rows_before(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    sizes = {"max_position_embeddings": 12, "initializer_range": 0.2}
    meaning = tiny_meaning(tmp_path, rope_parameters=rope, **sizes).but(steps=1)
    alone = [mean_loss(load_model(meaning.model), [row]) for row in make_rows(16)[:7]]
    expected = sum(loss.item() * count for loss, count in alone) / sum(n for _, n in alone)
    for micro_batch in (1, 3):
        settings = f"train.micro_batch={micro_batch} data.seq_len=32"
        run = train(meaning, tmp_path / str(micro_batch), settings).dir
        assert read_metrics(run)[0]["loss"] == pytest.approx(expected, abs=1e-4)


def test_llama4_is_packed_only_within_its_chunks(tmp_path):
    meaning = tiny_meaning(tmp_path, "llama4_text", **LLAMA4).but(steps=1, global_batch=16)
    with pytest.raises(UserError, match=r"From 32 tokens on.*data\.seq_len=31 or less"):
        train(meaning, tmp_path / "long", "data.pack=true data.seq_len=96")
    expected = plain_loop(meaning)
    for name, settings in (("packed", "data.pack=true data.seq_len=31"), ("joined", "")):
        run = train(meaning, tmp_path / name, settings, "train.micro_batch=8")
        assert_follows(run.dir, expected)


def test_verify_shortens_a_models_lengths_with_its_rows(tmp_path):
    """The plugin restores transformers' per-batch RoPE, which is wrong only past the limit."""
    rope = {"rope_parameters": dict(LONGROPE), "original_max_position_embeddings": 400}
    meaning = tiny_meaning(tmp_path, "phi3", initializer_range=0.2, **rope)
    rows = [{"input_ids": [3 + n % 90 for n in range(size)]} for size in (30, 600) * 8]
    plugin = tmp_path / "stock.py"
    plugin.write_text(
        "from isotrain import hookimpl\nLAYOUT_ONLY = True\n@hookimpl\n"
        "def transform_model(model):\n    del model.model.rotary_emb.forward\n"
    )
    words = [f"model.name={meaning.model}", f"data.train={save_rows(meaning.data, rows)}"]
    words += ["plugins.host_split.enabled=false", "data.shuffle=false"]
    assert check_layouts(*words, layouts=[""]) == {"": "matches"}
    with pytest.raises(AssertionError, match="At fault: plugin stock"):
        check_layouts(*words, f"plugins.stock.file={plugin}", layouts=[""])
