"""Builds the C++ kernels on first use, keeps them in the user's cache, and loads them."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from isotrain_plugins.int8.backends.base import Unavailable

SOURCES = Path(__file__).parent / "kernels"
# No -march=native: hosts with different processors may share one cache. No contraction: results
# must round as PyTorch's do.
FLAGS = ("-std=c++17", "-O3", "-mavx2", "-mfma", "-mf16c", "-ffp-contract=off", "-shared", "-fPIC")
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
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "isotrain"
    cache = Path(os.environ.get("ISOTRAIN_CACHE") or default).expanduser().absolute()
    return _library(cache / "int8", os.environ.get("CXX"))


@functools.cache
def _library(cache: Path, compiler: str | None) -> ctypes.CDLL:
    path = cache / f"kernels-{_digest()}.so"
    with suppress(OSError):
        return _load(path)
    command = _compiler(compiler)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # Ranks that race each build their own copy and rename it into place, so no lock is needed.
        with tempfile.TemporaryDirectory(dir=cache, prefix="build-") as folder:
            _build(command, Path(folder) / path.name).replace(path)
        return _load(path)
    except OSError:  # the cache is read-only, full, or mounted noexec
        pass
    try:
        with tempfile.TemporaryDirectory() as folder:
            return _load(_build(command, Path(folder) / path.name))
    except OSError as error:
        raise Unavailable(
            f"the kernels cannot be kept in {cache} ({error}); set ISOTRAIN_CACHE to another folder"
        ) from error


def _digest() -> str:
    digest = hashlib.sha256(repr((FLAGS, platform.system(), platform.libc_ver())).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _compiler(named: str | None) -> list[str]:
    for command in [shlex.split(named)] if named else [["c++"], ["g++"], ["clang++"]]:
        if command and shutil.which(command[0]):
            return command
    raise Unavailable("no C++ compiler was found; install g++ or clang++, or name one in CXX")


def _build(compiler: list[str], path: Path) -> Path:
    command = [*compiler, *FLAGS, str(SOURCES / "entries.cpp"), "-o", str(path)]
    # With OpenMP the kernels share PyTorch's threads. Without it they run on one.
    for openmp in (["-fopenmp"], []):
        result = subprocess.run([*command, *openmp], capture_output=True, text=True, check=False)
        if result.returncode == 0:
            with path.open("rb") as built:
                os.fsync(built.fileno())
            return path
    cause = next((line for line in result.stderr.splitlines() if "error" in line), "no message")
    raise Unavailable(
        f"{compiler[0]} could not build the kernels ({cause}); name a C++17 compiler in CXX"
    )


def _load(path: Path) -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(path))
    for entry in (loaded.multiply, loaded.quantise, loaded.dequantise):
        entry.argtypes, entry.restype = [ctypes.POINTER(Call)], None
    return loaded
