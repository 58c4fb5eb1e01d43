"""What tests need to send a run through a GPU's kernels, where there is no GPU."""

from importlib.metadata import version

import pytest
from packaging.version import Version

# With the `fp32_flash` fixture, a run takes a GPU's attention and is held to fp32's tolerances.
VARLEN = ["train.precision=fp32", "train.packed_attention=varlen"]
# This also needs TRITON_INTERPRET=1.
GPU_PATH = [*VARLEN, "plugins.liger.enabled=true"]
SMALLEST_SHARED_MEMORY = 99 * 1024  # per block, on sm_86 and sm_89


def need_the_interpreter():
    if Version(version("triton")) < Version("3.7") and Version(version("numpy")) >= Version("2.4"):
        pytest.skip("the interpreter of Triton 3.6 cannot run a loop under numpy 2.4")


def compiled(kernel, capability, pointers, constants, **options):
    """As a launch on that GPU would compile it, with sizes that are multiples of 16."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    names = kernel.arg_names
    types = {n: "constexpr" if n in constants else pointers.get(n, "i32") for n in names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, n in enumerate(names) if n not in constants}
    source = ASTSource(kernel, types, constants, aligned)
    return triton.compile(
        source,
        target=GPUTarget("cuda", capability, 32),
        options=options | {"enable_fp_fusion": False},
    )
