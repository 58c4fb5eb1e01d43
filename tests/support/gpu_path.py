"""Overrides that send a run on the CPU through the code that a GPU runs."""

from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

VARLEN = [
    f"plugins.flash_on_cpu.file={Path(__file__).with_name('flash_on_cpu.py')}",
    "train.packed_attention=varlen",
]
# This needs TRITON_INTERPRET=1.
GPU_PATH = [*VARLEN, "plugins.liger.enabled=true"]


def need_the_interpreter():
    if Version(version("triton")) < Version("3.7") and Version(version("numpy")) >= Version("2.4"):
        pytest.skip("the interpreter of Triton 3.6 cannot run a loop under numpy 2.4")
