"""Stores plugins' state as JSON beside tensors, so that loading unpickles nothing."""

from collections.abc import Callable
from typing import Any

import torch

_TENSOR = "__tensor__"


def encode(value: Any, key: str, tensors: dict[str, torch.Tensor]) -> Any:
    """The value as JSON, with each tensor copied into `tensors` and named in its place."""
    if isinstance(value, torch.Tensor):
        name = f"{key}#{len(tensors)}"
        tensors[name] = value.detach().to("cpu", copy=True).contiguous()
        return {_TENSOR: name}
    if isinstance(value, dict) and all(isinstance(name, str) for name in value):
        return {name: encode(item, f"{key}/{name}", tensors) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode(item, key, tensors) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"{key} is a {type(value).__name__}: use JSON values (text keys) and tensors")


def decode(value: Any, tensor: Callable[[str], torch.Tensor]) -> Any:
    if isinstance(value, dict):
        if value.keys() == {_TENSOR}:
            return tensor(value[_TENSOR])
        return {name: decode(item, tensor) for name, item in value.items()}
    if isinstance(value, list):
        return [decode(item, tensor) for item in value]
    return value
