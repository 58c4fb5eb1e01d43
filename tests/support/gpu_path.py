"""Overrides that send a run on the CPU through the code that a GPU runs."""

from pathlib import Path

VARLEN = [
    f"plugins.flash_on_cpu.file={Path(__file__).with_name('flash_on_cpu.py')}",
    "train.packed_attention=varlen",
]
# This needs TRITON_INTERPRET=1.
GPU_PATH = [*VARLEN, "plugins.liger.enabled=true"]
