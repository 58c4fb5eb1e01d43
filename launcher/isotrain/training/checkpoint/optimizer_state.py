"""An optimizer's state for one master tensor, in a form that does not depend on the layout."""

from typing import Any

import torch

from isotrain.support.errors import RunFailed

Moments = dict[str, torch.Tensor]  # Each is as large as the master.
Counters = dict[str, Any]  # They are the same for every master, as Adam's step is.


def read_state(optimizer: Any, master: torch.Tensor) -> tuple[Moments, Counters]:
    moments, counters = {}, {}
    for key, value in optimizer.state.get(master, {}).items():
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
    if values:
        optimizer.state[master] = values
