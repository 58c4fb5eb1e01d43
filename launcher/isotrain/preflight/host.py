"""Whether this host can run the config: its devices, precision, compiler and disk."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch

from isotrain.config.schema import Config
from isotrain.config.sections.training import DEFAULT_MICRO_BATCH
from isotrain.preflight.repeatability import with_fixed_passes
from isotrain.support.machine import nvidia_present, total_memory

Device = Literal["cpu", "cuda"]
GIB = 2**30
_GPUS_GIVEN = ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS")


def device_type() -> Device:
    return "cuda" if torch.cuda.is_available() else "cpu"


def default_precision(device: Device) -> Literal["fp32", "bf16", "fp16"]:
    if device == "cpu":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def with_micro_batch(config: Config, device: Device) -> Config:
    """Fill in an unset micro-batch. GPUs get `auto`, since a few rows would leave them idle."""
    if config.train.one_row_per_pass:
        return with_fixed_passes(config)
    rows = config.train.micro_batch or ("auto" if device == "cuda" else DEFAULT_MICRO_BATCH)
    return replace(config, train=replace(config.train, micro_batch=rows))


def with_precision(config: Config, device: Device) -> Config:
    """Resolve `auto`. A GPU that is planned for, but absent, is assumed to have bf16."""
    if config.train.precision != "auto":
        return config
    is_present = device in ("cpu", device_type())
    precision = default_precision(device) if is_present else "bf16"
    return replace(config, train=replace(config.train, precision=precision))


def device_bytes(config: Config, device: Device) -> int:
    if config.cluster.memory_gb:
        return int(config.cluster.memory_gb * GIB)
    if device == "cuda":
        return torch.cuda.get_device_properties(0).total_memory
    return total_memory() // config.cluster.devices


def check_machine(config: Config, device: Device) -> list[str]:
    problems = []
    precision, devices = config.train.precision, config.cluster.devices
    # A CPU build of torch is taken as deliberate, unless the job was given GPUs.
    expects_gpu = torch.version.cuda or any(os.environ.get(name) for name in _GPUS_GIVEN)
    if expects_gpu and (cause := unusable_gpu()):
        problems.append(f'{cause} To train on the CPU, set CUDA_VISIBLE_DEVICES="".')
    if device == "cuda" and devices > (present := torch.cuda.device_count()):
        problems.append(
            f"cluster.devices={devices}, but this host has {present} GPUs. Use at most {present}, "
            'or set CUDA_VISIBLE_DEVICES="" to run on the CPU.'
        )
    if precision == "fp16" and device == "cpu":
        problems.append("train.precision=fp16 needs a CUDA GPU. Use bf16 or fp32 on the CPU.")
    if precision == "bf16" and device == "cuda" and default_precision(device) != "bf16":
        problems.append("This GPU has no bf16. Use train.precision=fp16.")
    if config.train.compile and not shutil.which(os.environ.get("CXX", "g++")):
        problems.append(
            "train.compile=true needs a C++ compiler, and there is none. Install g++ or set CXX, "
            "or set train.compile=false."
        )
    return problems


def unusable_gpu() -> str | None:
    """Why torch cannot use a GPU that this host has."""
    if torch.cuda.is_available() or not nvidia_present():
        return None
    if torch.version.cuda is None:
        return (
            f"This host has an NVIDIA GPU, and torch {torch.__version__} is built for CPUs. "
            "Install a CUDA build of torch."
        )
    return (
        f"This host has an NVIDIA GPU that torch {torch.__version__} cannot use. `nvidia-smi` must "
        f"show CUDA {torch.version.cuda} or later: update the driver, or install an older build."
    )


def device_notes(config: Config, device: Device) -> list[str]:
    if cause := unusable_gpu():
        return [f"Warning: this run trains on the CPU. {cause}"]
    notes, used = [], config.cluster.devices
    if device == "cuda" and (present := torch.cuda.device_count()) > used:
        notes.append(
            f"This run uses {used} of {present} GPUs. cluster.devices={present} takes all."
        )
    return notes + config.optimizer.notes(config, device)


def disk_warning(config: Config, folder: Path, parameters: int, saves: int = 1) -> list[str]:
    """Counts every parameter as trained, so it errs on the safe side."""
    per_parameter = 4 * (1 + config.optimizer.moments)
    # A new checkpoint is written in full before the oldest is deleted.
    at_once = saves if config.checkpoint.keep == "all" else config.checkpoint.keep + 1
    needed = parameters * (per_parameter * at_once + 4)
    checkpoints = folder.absolute() / "checkpoints"
    existing = next(path for path in (checkpoints, *checkpoints.parents) if path.exists())
    held = sum(file.stat().st_size for file in folder.glob("checkpoints/*/*"))
    free = shutil.disk_usage(existing).free
    if needed <= free + held:
        return []
    return [
        f"Warning: checkpoints and the model may need {needed / GIB:.3g} GiB of disk, and "
        f"{existing} has {free / GIB:.3g} GiB free. Make room, or lower checkpoint.keep."
    ]
