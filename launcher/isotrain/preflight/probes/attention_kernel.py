"""Times the `varlen` route's kernels on a rank's own GPU, and leaves the fastest one active."""

from functools import partial
from typing import Any

import torch

from isotrain.model.attention import backends, kernels
from isotrain.model.attention.boundaries import Boundaries
from isotrain.preflight.probes.attention_route import heads_and_windows, kernel_fault
from isotrain.runtime.run import Run
from isotrain.support.comparison import random_inputs, seconds_of
from isotrain.support.errors import UserError

_LONGEST_TIMED = 16384  # tokens; the ratio of two kernels' times hardly changes beyond
_LEAST_SPEEDUP = 1.1  # over torch's own kernel; a smaller gain may be noise in the timing
_CHECKED_LENGTHS = (37, backends.LONG + 77, 1, 130)


def choose_kernel(run: Run, longest_row: int) -> None:
    asked = run.config.train.attention_kernel
    if asked not in ("auto", backends.FLASH):
        if fault := _fault(asked, run):
            raise UserError(f"train.attention_kernel={asked} cannot work here: {fault}. Use auto.")
        return
    if asked != "auto" or run.attention != "varlen" or longest_row < backends.LONG:
        return
    run.phase("timing attention's kernels")
    length, seconds = min(longest_row, _LONGEST_TIMED), {}
    backends.activate(backends.FLASH)  # It is timed first, and was checked before launch.
    for name in backends.names():
        if name == backends.FLASH or _fault(name, run) is None:
            seconds[name] = _seconds(run.description.config, length, run.device, run.dtype)
    fastest = min(seconds, key=seconds.__getitem__)
    speed = seconds[backends.FLASH] / seconds[fastest]
    backends.activate(fastest if speed >= _LEAST_SPEEDUP else backends.FLASH)
    if speed >= _LEAST_SPEEDUP:
        run.note_once(
            f"Attention takes {fastest}, which is {speed:.1f} times as fast on long examples."
        )


def _fault(name: str, run: Run) -> str | None:
    """Activates the kernel, and compares it with the plain path."""
    if run.attention != "varlen":
        return f"attention takes the {run.attention} route, and not varlen"
    try:
        backends.activate(name)
    except Exception as error:  # Its package is missing, or refuses this GPU in its own way.
        return f"it cannot be loaded ({type(error).__name__}: {error})"
    return kernel_fault("varlen", run.description.config, run.device, run.dtype, _CHECKED_LENGTHS)


def _seconds(model_config: Any, length: int, device: torch.device, dtype: torch.dtype) -> float:
    (queries, keys, width), _ = next(heads_and_windows(model_config))
    shapes = [(1, length, heads, width) for heads in (queries, keys, keys)]
    inputs = [tensor.transpose(1, 2) for tensor in random_inputs(shapes, device, dtype)]
    boundaries = Boundaries(1, (length,), device, varlen=True)
    return seconds_of(partial(kernels.varlen, boundaries=boundaries, scale=None), inputs)
