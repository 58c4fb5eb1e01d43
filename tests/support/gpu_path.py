"""What tests need to send a run through a GPU's kernels, where there is no GPU."""

from importlib.metadata import version

import pytest
from packaging.version import Version

# With the `fp32_flash` fixture, a run takes a GPU's attention and is held to fp32's tolerances.
VARLEN = ["train.precision=fp32", "train.packed_attention=varlen"]
# This also needs TRITON_INTERPRET=1.
GPU_PATH = [*VARLEN, "plugins.liger.enabled=true"]


def need_the_interpreter():
    if Version(version("triton")) < Version("3.7") and Version(version("numpy")) >= Version("2.4"):
        pytest.skip("the interpreter of Triton 3.6 cannot run a loop under numpy 2.4")
