"""A step of the 8B LoRA recipe, at its real size, on CUDA tensors that have no values."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.planning import LLAMA_8B, config_only
from support.tiny import make_rows

pytestmark = pytest.mark.soft_gpu

pytest.importorskip("liger_kernel")

ONE_LAYER = "model.config.num_hidden_layers=1"
RECOMPUTE = ["plugins.recompute.enabled=true", "plugins.recompute.share=1.0"]


def step(folder, *overrides):
    command = [sys.executable, Path(__file__).with_name("fake_step.py"), folder, *overrides]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_it_never_waits_for_the_gpu_and_holds_no_square(tmp_path):
    two_passes = ["train.global_batch=2", "plugins.lora.dropout=0.1"]
    found = step(tmp_path, *two_passes, *RECOMPUTE, "plugins.recompute.share=0.25")
    assert found["parameters"] > 8e9
    assert {"lora", "liger", "recompute", "unpad"} <= set(found["plugins"])
    assert found["waits"] == found["squares"] == []
    # In each pass, a quarter of the layers run twice.
    assert (
        found["calls"]["_varlen_attn"] == found["calls"]["_swiglu_forward_kernel"] == 2 * (32 + 8)
    )


def test_its_products_are_priced_as_the_arithmetic_says(tmp_path):
    row = {"input_ids": list(range(3, 3004))}
    (tmp_path / "row.jsonl").write_text(json.dumps(row))
    words = [f"data.train={tmp_path / 'row.jsonl'}", "train.global_batch=1"]
    found = step(tmp_path, *words, "model.config.num_hidden_layers=2")
    attention, mlp = 4096 * (4096 + 2 * 1024), 4096 * (4096 + 3 * 14336)
    # The first layer's queries, keys and values need no gradient for their input.
    weights_passed = 4 * (attention + mlp) - attention
    assert found["parts"]["products"] == pytest.approx(2 * 3001 * weights_passed / 798e12, rel=1e-3)


def test_nor_does_dpo(tmp_path):
    rows = iter(make_rows(8))
    pairs = [{"chosen": str(next(rows)), "rejected": str(next(rows))} for _ in range(4)]
    lines = (json.dumps(pair | {"prompt": "Count."}) + "\n" for pair in pairs)
    (tmp_path / "pairs.jsonl").write_text("".join(lines))
    words = [f"data.train={tmp_path / 'pairs.jsonl'}", "data.pack=false", "model.tokenizer=bytes"]
    found = step(tmp_path, "task=dpo", *words, *RECOMPUTE, ONE_LAYER)
    assert found["waits"] == found["squares"] == [] and found["calls"]["_varlen_attn"] == 2


def test_nor_does_distillation(tmp_path):
    config_only(tmp_path / "teacher", **LLAMA_8B | {"num_hidden_layers": 2})
    words = ["task=distill", f"task.teacher={tmp_path / 'teacher'}"]
    found = step(tmp_path, *words, *RECOMPUTE, ONE_LAYER)
    assert found["waits"] == found["squares"] == []
    assert found["calls"]["_varlen_attn"] == 4 * (2 + 2)


def test_the_trace_shows_both_where_attention_has_masks(tmp_path):
    found = step(tmp_path, "train.packed_attention=mask", ONE_LAYER)
    assert found["waits"] and any(shape[-1] == shape[-2] > 2000 for shape in found["squares"])
