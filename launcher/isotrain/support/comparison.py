"""Compares a fast path with the plain one, on the device that will run it."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.support.check import Check
from isotrain.support.threads import one_thread

# The largest relative error that passes. A wrong kernel is off by far more, and 16-bit rounding
# reaches about a fifth of the limit.
_LIMITS = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
_TIMING_SECONDS = 0.2
_ROOM_FOR_8B = 14 * 2**30  # The loss's check holds the output layer and its gradient in fp32.

Kernel = Callable[..., Tensor | Sequence[Tensor]]


@torch.no_grad()
def relative_error(found: Tensor, expected: Tensor, order: float = 2, floor: float = 0.0) -> float:
    """The norm of the difference, as a share of the expected norm plus `floor`.

    The result may be NaN, so test `error <= limit`, and not `error > limit`.
    """
    difference = torch.linalg.vector_norm(found.float() - expected.float(), order)
    return float(difference / (torch.linalg.vector_norm(expected.float(), order) + floor))


def check_kernel(
    name: str,
    fast: Kernel,
    plain: Kernel,
    inputs: Sequence[Tensor],
    *,
    limit: float | None = None,
    timed: bool = False,
) -> Check:
    """Compare the results, and the gradients of the inputs that require one.

    `plain` runs in fp32 for the comparison, and in the inputs' dtype for the timing.
    """
    widened = [t.float() if t.is_floating_point() else t for t in inputs]
    try:
        with torch.enable_grad():
            found = _outputs_and_gradients(fast, inputs)
            error = _largest_error(found, _outputs_and_gradients(plain, widened))
            speed = seconds_of(plain, inputs) / seconds_of(fast, inputs) if timed else None
    except Exception as raised:  # compilers, libraries and drivers each raise their own kinds
        return Check.raised(name, raised)
    return _check_within_limit(name, error, limit or _LIMITS[inputs[0].dtype], speed)


@one_thread()
def check_model_change(
    name: str, probe: nn.Module, change: Callable[[nn.Module], object], device: torch.device
) -> Check:
    """Compare the loss and the gradients of a small model in fp32, before and after a change."""

    def results(model: Any) -> list[Tensor]:
        size = model.config.get_text_config().vocab_size
        ids = torch.arange(3, 45, device=device).view(2, -1) % size
        if model.get_output_embeddings() is None:  # its labels are not tokens
            loss = model(input_ids=ids, use_cache=False)[0].square().mean()
        else:
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
        return [loss, torch.cat([gradient.flatten() for gradient in gradients])]

    try:
        with torch.enable_grad():
            model = copy.deepcopy(probe).to(device)
            expected = results(model)
            change(model)
            error = _largest_error(results(model), expected)
    except Exception as raised:
        return Check.raised(name, raised)
    return _check_within_limit(name, error, _LIMITS[torch.float32])


def has_room_for_8b(device: torch.device) -> bool:
    """Whether `isotrain doctor` can try kernels on this device at the sizes of an 8B model."""
    return device.type == "cuda" and torch.cuda.mem_get_info(device)[0] >= _ROOM_FOR_8B


def random_inputs(
    shapes: Sequence[Sequence[int]], device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    """Standard normal tensors that require gradients. The global random state is not used."""
    generator = torch.Generator(device).manual_seed(0)
    drawn = (torch.randn(tuple(shape), generator=generator, device=device) for shape in shapes)
    return [tensor.to(dtype).requires_grad_() for tensor in drawn]


def _check_within_limit(name: str, error: float, limit: float, speed: float | None = None) -> Check:
    if error <= limit:
        return Check(name, True, error=error, speed=speed)
    detail = f"its result is {error:.1e} from the plain path's, and the limit is {limit:.0e}"
    return Check(name, False, detail, error if math.isfinite(error) else None, speed)


def _outputs_and_gradients(kernel: Kernel, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Some kernels overwrite their inputs or the upstream gradients, so both are new tensors."""
    leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
    result = kernel(*(leaf.clone() for leaf in leaves))
    outputs = [result] if isinstance(result, Tensor) else list(result)
    if not (wanted := [leaf for leaf in leaves if leaf.requires_grad]):
        return outputs
    waves = [torch.arange(1, 1 + o.numel(), device=o.device).sin().view(o.shape) for o in outputs]
    copies = [output.detach().clone() for output in outputs]
    upstream = [wave.to(output.dtype) for wave, output in zip(waves, outputs, strict=True)]
    return [*copies, *torch.autograd.grad(outputs, wanted, upstream)]


def _largest_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    errors = [relative_error(fast, plain) for fast, plain in zip(found, expected, strict=True)]
    return float(torch.tensor(errors).max())  # Unlike Python's, torch's maximum keeps a NaN.


def seconds_of(kernel: Kernel, inputs: Sequence[Tensor]) -> float:
    """The time of the fastest pass. After the first, passes repeat for `_TIMING_SECONDS`."""
    leaves = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs]
    wanted, device = [leaf for leaf in leaves if leaf.requires_grad], inputs[0].device
    times: list[float] = []
    gradients: list[Tensor] = []
    while len(times) < 2 or sum(times[1:]) < _TIMING_SECONDS:
        started = time.perf_counter()
        result = kernel(*leaves)
        outputs = [result] if isinstance(result, Tensor) else list(result)
        if wanted:
            # The gradients are random, since equal values are the slowest case of an int8 product.
            shapes, dtype = [output.shape for output in outputs], outputs[0].dtype
            gradients = gradients or [t.detach() for t in random_inputs(shapes, device, dtype)]
            torch.autograd.grad(outputs, wanted, gradients)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)
