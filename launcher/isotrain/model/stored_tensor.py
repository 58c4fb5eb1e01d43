"""A tensor in a model's files, which is read only when it is wanted."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from isotrain.model.parameter_shard import Cut


@dataclass(frozen=True)
class StoredTensor:
    read: Callable[[], torch.Tensor]
    shape: tuple[int, ...] | None = None  # None if it is known only after conversion
    read_rows: Callable[[Cut], torch.Tensor] | None = None
    coded: bool = False  # whether it holds 8-bit codes, which mean nothing without their scales

    def read_part(self, cut: Cut | None) -> torch.Tensor:
        if cut and cut.dim == 0 and self.read_rows:
            return self.read_rows(cut)
        return cut.of(self.read()) if cut else self.read()
