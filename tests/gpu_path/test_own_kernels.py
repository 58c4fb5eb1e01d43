"""The Triton kernels for dropout and the experts: interpreted, compiled, and in a run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from isotrain.model.dropout.applying import kernel_fault
from isotrain.model.grouped_product import check_triton_kernel
from isotrain.testing import LAYOUTS, check_layouts, tiny_run
from support.families import family
from support.gpu_path import SMALLEST_SHARED_MEMORY, compiled, need_the_interpreter
from support.reference import assert_follows, curve_of

dropout = pytest.importorskip("isotrain.model.dropout.triton_kernel")
experts = pytest.importorskip("isotrain.model.grouped_kernels")

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@pytest.mark.slow
def test_they_give_the_plain_result_in_the_interpreter():
    need_the_interpreter()
    script, environment = Path(__file__).with_name("own_kernels.py"), {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [sys.executable, script], env=os.environ | environment, capture_output=True
    )
    assert done.stdout == b"passed\n", done.stderr.decode()


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "kind"), [(80, "bf16"), (89, "fp16"), (90, "fp32")])
@pytest.mark.parametrize("shape", [(128, 1536, 2048), (128, 8, 2048)])
def test_they_compile_for_real_cards(capability, kind, shape, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    floats = dict.fromkeys(("rows", "weight", "output", "gradient", "values"), f"*{kind}")
    tile = experts.tile_of(torch.empty(shape, dtype=TYPES[kind], device="meta"))
    for kernel, constants in ((experts.multiply, {"EXPERTS": 128}), (experts.weight_gradient, {})):
        sizes = tile | constants | {"input_stride": 1}
        built = compiled(kernel, capability, floats | {"ends": "*i32"}, sizes)
        assert built.metadata.shared <= SMALLEST_SHARED_MEMORY
        assert ("mma." in built.asm["ptx"]) == (kind != "fp32")  # fp32 must not become TF32.
    pointers = floats | {"rows": "*i32", "columns": "*i32", "scale": "fp32"}
    assert "mul.lo.s32" in compiled(dropout.drop, capability, pointers, {"BLOCK": 1024}).asm["ptx"]


@pytest.mark.soft_gpu
def test_a_run_with_both_follows_one_without_them(monkeypatch, capfd):
    need_the_interpreter()
    job = f"{family('mixtral')} plugins.lora.enabled=true plugins.lora.dropout=0.2 train.steps=2"
    job += " train.precision=fp32 plugins.liger.enabled=false train.micro_batch=7 data.eval=null"
    without = tiny_run(*job.split(), "optimizer=sgd", "optimizer.lr=0.5")
    assert capfd.readouterr().err.count("fused kernel") == 2
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    fused = tiny_run(*job.split(), "optimizer=sgd", "optimizer.lr=0.5", *LAYOUTS[2].split())
    assert "fused kernel" not in capfd.readouterr().err
    assert_follows(fused.dir, curve_of(without.dir), weights=1e-6)


@pytest.mark.real_gpu("Triton's compiled kernels")
def test_they_work_on_this_gpu():
    device = torch.device("cuda")
    assert kernel_fault(device) is None
    assert all(check_triton_kernel(device, dtype).ok for dtype in TYPES.values())
    layout = "train.precision=fp32"
    assert check_layouts(*family("mixtral").split(), layouts=[layout]) == {layout: "matches"}
