"""Loads the C++ kernels."""

import ctypes
from pathlib import Path

import torch

from isotrain import CannotBuild, native_library
from isotrain_plugins.int8.backends.base import Unavailable

SOURCE = Path(__file__).parent / "kernels" / "entries.cpp"
# The compiler must not fuse multiplies and adds, so that results round as PyTorch's do.
FLAGS = ("-O3", "-mavx2", "-mfma", "-mf16c", "-ffp-contract=off")
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class Call(ctypes.Structure):
    """The struct of kernels/call.h, which describes the fields."""

    _fields_ = (
        ("rows", ctypes.c_int64),
        ("inputs", ctypes.c_int64),
        ("outputs", ctypes.c_int64),
        ("dtype", ctypes.c_int64),
        ("threads", ctypes.c_int64),
        ("input", ctypes.c_void_p),
        ("input_factors", ctypes.c_void_p),
        ("output", ctypes.c_void_p),
        ("weights", ctypes.c_void_p),
        ("transposed", ctypes.c_int64),
        ("output_scales", ctypes.c_void_p),
        ("bias", ctypes.c_void_p),
        ("outliers", ctypes.c_int64),
        ("columns", ctypes.c_void_p),
        ("kept", ctypes.c_void_p),
        ("quantised", ctypes.c_void_p),
        ("row_scales", ctypes.c_void_p),
        ("sums", ctypes.c_void_p),
    )


def library() -> ctypes.CDLL:
    """The kernels, or `Unavailable` with the cause and the fix."""
    features = torch.cpu.get_capabilities()
    if not all(features.get(feature) for feature in ("avx2", "fma3", "f16c")):
        raise Unavailable("this processor has no AVX2")
    try:
        loaded = native_library("int8", SOURCE, FLAGS)
    except CannotBuild as error:
        raise Unavailable(str(error)) from error
    for entry in (loaded.multiply, loaded.quantise, loaded.dequantise):
        entry.argtypes, entry.restype = [ctypes.POINTER(Call)], None
    return loaded
