"""An optimizer's state for one master tensor, in a form that does not depend on the layout."""

from typing import Any

import torch

from isotrain.errors import RunFailed

Moments = dict[str, torch.Tensor]  # Each is as large as the master.
Counters = dict[str, Any]  # They are the same for every master, as Adam's step is.


def converts_state(optimizer: Any) -> bool:
    """Whether checkpoints hold another form of its state, which it makes anew in host memory."""
    return hasattr(optimizer, "portable_state")


def read_state(optimizer: Any, master: torch.Tensor) -> tuple[Moments, Counters]:
    converts = converts_state(optimizer)
    state = optimizer.portable_state(master) if converts else optimizer.state.get(master, {})
    moments, counters = {}, {}
    for key, value in state.items():
        if not isinstance(value, torch.Tensor):
            counters[key] = {"value": value, "tensor": False}
        elif value.dim() == 0 and (master.dim() > 0 or key == "step"):
            counters[key] = {"value": value.item(), "tensor": True}
        elif value.numel() == master.numel():
            moments[key] = value
        else:
            raise RunFailed(
                f"{type(optimizer).__name__} keeps {key} per tensor, not per element, so its "
                "result would depend on the layout. Use an element-wise optimizer."
            )
    return moments, counters


def write_state(optimizer: Any, master: torch.Tensor, moments: Moments, counters: Counters) -> None:
    values: dict[str, Any] = dict(moments)
    for key, counter in counters.items():
        value = counter["value"]
        values[key] = torch.tensor(value, device=master.device) if counter["tensor"] else value
    if not values:
        return
    if load := getattr(optimizer, "load_portable_state", None):
        load(master, values)
    else:
        optimizer.state[master] = values
