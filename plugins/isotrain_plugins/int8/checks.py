"""For `isotrain doctor`: compares the back end that a run would take with a float layer."""

from functools import partial

import torch
from torch import Tensor

from isotrain import Check, check_kernel, has_room_for_8b, random_inputs
from isotrain_plugins.int8.backends.choice import choose
from isotrain_plugins.int8.layers import FrozenLinear

_ROUNDING = 0.03  # of a result's norm


def check_back_end(device: torch.device) -> list[Check]:
    choice, on_gpu = choose(device), device.type == "cuda"
    checks = []
    for name, cause in choice.passed_over.items():
        if name in choice.faulty:
            checks.append(Check(f"int8, {name}", False, cause))
        else:  # A machine may lack a back end's hardware or compiler, which is not a failure.
            checks.append(Check.skip(f"int8, {name}", cause))
    tokens, width = (4096, 4096) if has_room_for_8b(device) else (256, 1024)
    dtype = torch.float16 if on_gpu else torch.float32
    x, drawn = random_inputs([(tokens, width), (width, width)], device, dtype)
    weight = drawn.detach() / width**0.5

    def plain(x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight.T

    variants = {f"int8, {choice.backend.name}": False}
    if on_gpu:
        variants[f"int8, {choice.backend.name}, transposed copy"] = True
    for name, two_copies in variants.items():
        layer = FrozenLinear(weight.shape, weight.float, [0, 5], None, choice.backend, two_copies)
        fast = partial(lambda layer, x, _: layer(x), layer)
        checks.append(check_kernel(name, fast, plain, [x, weight], limit=_ROUNDING, timed=True))
    return checks
