"""Builds a plugin's C++ kernels on first use, keeps them in the user's cache, and loads them."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from isotrain.support.errors import IsotrainError
from isotrain.support.user_cache import user_cache

_SOURCE_SUFFIXES = (".cpp", ".h")


class CannotBuild(IsotrainError):
    """Why there are no kernels on this machine, and what to do about it."""


def native_library(plugin: str, source: Path, flags: Sequence[str]) -> ctypes.CDLL:
    """`source` as a C++17 library, with OpenMP where the compiler has it.

    It is built anew when `flags` change, or a .cpp or .h file beside it does. Hosts with different
    processors may share one cache, so name their features in `flags`, and never `-march=native`.
    """
    return _library(user_cache() / plugin, source, tuple(flags), os.environ.get("CXX"))


@functools.cache
def _library(
    cache: Path, source: Path, flags: tuple[str, ...], compiler: str | None
) -> ctypes.CDLL:
    path = cache / f"kernels-{_digest(source, flags)}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(path))
    command = [*_compiler(compiler), "-std=c++17", "-shared", "-fPIC", *flags, str(source)]
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # Ranks that race each build their own copy and rename it into place, so no lock is needed.
        with tempfile.TemporaryDirectory(dir=cache, prefix="build-") as folder:
            _build(command, Path(folder) / path.name).replace(path)
        return ctypes.CDLL(str(path))
    except OSError:  # the cache is read-only, full, or mounted noexec
        pass
    try:
        with tempfile.TemporaryDirectory() as folder:
            return ctypes.CDLL(str(_build(command, Path(folder) / path.name)))
    except OSError as error:
        raise CannotBuild(
            f"the kernels cannot be kept in {cache} ({error}); set ISOTRAIN_CACHE to another folder"
        ) from error


def _digest(source: Path, flags: tuple[str, ...]) -> str:
    system = (platform.system(), platform.machine(), platform.libc_ver())
    digest = hashlib.sha256(repr((source.name, flags, system)).encode())
    for file in sorted(source.parent.iterdir()):
        if file == source or file.suffix in _SOURCE_SUFFIXES:
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _compiler(named: str | None) -> list[str]:
    candidates = [shlex.split(named)] if named else [["c++"], ["g++"], ["clang++"]]
    for command in candidates:
        if command and shutil.which(command[0]):
            return command
    raise CannotBuild("no C++ compiler was found; install g++ or clang++, or name one in CXX")


def _build(command: list[str], path: Path) -> Path:
    # With OpenMP the kernels share PyTorch's threads. Without it they use one thread.
    for openmp in (["-fopenmp"], []):
        result = subprocess.run(
            [*command, "-o", str(path), *openmp], capture_output=True, text=True, check=False
        )
        if result.returncode == 0:
            with path.open("rb") as built:
                os.fsync(built.fileno())
            return path
    cause = next((line for line in result.stderr.splitlines() if "error" in line), "no message")
    raise CannotBuild(
        f"{command[0]} could not build the kernels ({cause}); name a C++17 compiler in CXX"
    )
