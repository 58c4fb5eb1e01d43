"""The Triton kernels, without a GPU: interpreted, and compiled."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from isotrain_plugins.int8.backends.gpu import TILES
from support.gpu_path import SMALLEST_SHARED_MEMORY, compiled, need_the_interpreter

triton = pytest.importorskip("triton")
kernels = pytest.importorskip("isotrain_plugins.int8.backends.triton_kernels")


@pytest.mark.slow
def test_kernels_give_the_plain_result_in_the_interpreter():
    need_the_interpreter()
    script = Path(__file__).with_name("triton_interpreted.py")
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.stdout == "passed\n", done.stderr


@pytest.fixture(autouse=True)
def fresh_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "tile", "instruction"),
    [
        (80, -1, r"mma\.sync\S*\.s32\.s8\.s8\.s32"),
        (90, -1, r"wgmma\.mma_async\S*\.s32\.s8\.s8"),
        (80, 1, r"mma\.sync\S*\.s32\.s8\.s8\.s32"),
        (90, 0, r"mma\S*\.s32\.s8\.s8"),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_the_product_compiles_to_int8_matrix_instructions(
    capability, tile, instruction, transposed
):
    kernel = compiled_product(capability, tile, transposed)
    assert re.search(instruction, kernel.asm["ptx"])
    assert kernel.metadata.shared <= SMALLEST_SHARED_MEMORY


@pytest.mark.slow
@pytest.mark.parametrize("transposed", [False, True])
def test_two_blocks_of_the_largest_tile_fit_an_h100s_registers(tmp_path, transposed):
    pytest.importorskip("triton", "3.9", reason="Triton 3.6 takes 147 registers with outliers")
    kernel = compiled_product(90, -1, transposed)
    (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
    usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    assert 2 * int(usage[1]) * 32 * kernel.metadata.num_warps <= 65536 and usage[2] == "0"


def compiled_product(capability, tile, transposed):
    sizes = dict(TILES[tile][1], TRANSPOSED=transposed)
    options = {key: sizes.pop(key) for key in ("num_warps", "num_stages")}
    pointers = {"quantised": "*i8", "weights": "*i8", "output": "*bf16", "outlier_inputs": "*bf16"}
    pointers |= dict.fromkeys(("row_scales", "output_scales", "bias", "kept"), "*fp32")
    if transposed:  # the backward pass has none of these
        sizes |= dict.fromkeys(("output_scales", "bias", "outlier_inputs", "kept"))
    return compiled(kernels.multiply, capability, pointers, sizes, **options)


@pytest.mark.parametrize("factors", [{}, {"factors": None}])
def test_quantising_compiles_without_fused_rounding(factors):
    pointers = {"x": "*fp16", "factors": "*fp32", "quantised": "*i8", "scales": "*fp32"}
    constants = {"BLOCK": 1024, "GIVEN": False, **factors}
    ptx = compiled(kernels.quantise, 80, pointers, constants).asm["ptx"]
    assert "div.rn.f32" in ptx
    assert "fma." not in ptx
    assert "0f4B400000" in ptx, "the compiler must not cancel the addition that rounds"
