"""Runs the checks in processes of their own, so that a crash or a hang is one more finding."""

import platform
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from isotrain.launch import workers
from isotrain.support import machine
from isotrain.support.check import Check
from isotrain.support.errors import IsotrainError
from isotrain.support.version import __version__

_LIBRARIES = (
    "torch",
    "transformers",
    "deepspeed",
    "peft",
    "bitsandbytes",
    "triton",
    "liger-kernel",
)
_KERNEL_SECONDS, _COLLECTIVE_SECONDS = 180.0, 60.0  # far more than a sound machine takes
_CPU_RANKS = 2


@dataclass(frozen=True)
class Diagnosis:
    device: str
    versions: dict[str, str | None]
    checks: list[Check]


def examine() -> Diagnosis:
    device, gpus, checks = "cpu", 0, [_driver()]
    try:
        gpus, found = workers.call(_try_kernels, stdout=2, seconds=_KERNEL_SECONDS)
    except IsotrainError as error:
        checks.append(Check("torch", False, str(error)))
    else:
        device = "cuda" if gpus else "cpu"
        checks += [found[0], _collectives(device, gpus or _CPU_RANKS), *found[1:]]
    return Diagnosis(device, _versions(), checks)


def _try_kernels() -> tuple[int, list[Check]]:
    from isotrain.tools.doctor import kernels  # Only the worker imports torch.

    return kernels.examine()


def _try_collectives(rank: int, ranks: int, device: str, store: Path) -> Check:
    from isotrain.tools.doctor import collectives

    return collectives.examine(rank, ranks, device, store)


def _versions() -> dict[str, str | None]:
    def version(library: str) -> str | None:
        try:
            return metadata.version(library)
        except metadata.PackageNotFoundError:
            return None

    system = {"python": platform.python_version(), "system": platform.platform()}
    return {"isotrain": __version__, **system, **{name: version(name) for name in _LIBRARIES}}


def _driver() -> Check:
    if not shutil.which("nvidia-smi"):
        return Check.skip("driver", "there is no nvidia-smi")
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=20)
    except subprocess.TimeoutExpired:
        return Check("driver", False, "nvidia-smi does not answer")
    first_line = (done.stdout + done.stderr).strip().partition("\n")[0]
    if done.returncode and not machine.nvidia_present():  # containers have it even without GPUs
        return Check.skip("driver", f"nvidia-smi finds no GPU: {first_line}")
    return Check("driver", done.returncode == 0, first_line)


def _collectives(device: str, ranks: int) -> Check:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(ranks) as pool:

        def rank(number: int) -> Check:
            arguments = (number, ranks, device, Path(folder) / "store")
            return workers.call(_try_collectives, *arguments, stdout=2, seconds=_COLLECTIVE_SECONDS)

        try:
            found = list(pool.map(rank, range(ranks)))
        except IsotrainError as error:
            return Check("collectives", False, str(error).splitlines()[-1])
    return next((check for check in found if not check.ok), found[0])
