"""What calibration learns about one layer."""

import torch
from torch import Tensor

from isotrain_plugins.int8.backends.base import Backend
from isotrain_plugins.int8.weights import Int8Weight

INPUTS_PER_OUTLIER = 32  # a float column takes four bytes, so this adds an eighth to the int8
MOST_OUTLIERS = 32


def outlier_count(setting: int | str, inputs: int) -> int:
    if isinstance(setting, int):
        return min(setting, inputs)
    return min(MOST_OUTLIERS, inputs // INPUTS_PER_OUTLIER)


def outlier_columns(x: Tensor, count: int) -> list[int]:
    """The columns that reach the largest magnitudes in these rows."""
    peaks = x.abs().amax(dim=0).float()
    return sorted(peaks.argsort(descending=True, stable=True)[:count].tolist())


def relative_error(x: Tensor, weight: Tensor, columns: list[int], backend: Backend) -> float:
    """The mean over tokens of |int8 output - float output| / |float output|.

    Token by token, since a few huge ones would otherwise hide the error of all the rest.
    """
    x = x.float()
    exact = x @ weight.T
    error = Int8Weight.of(weight, columns, backend).forward(x, None, backend).sub_(exact)
    sizes = exact.norm(dim=1)
    counted = (sizes > 0) & torch.isfinite(sizes)
    return float((error.norm(dim=1) / sizes)[counted].mean()) if counted.any() else 0.0
