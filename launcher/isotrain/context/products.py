"""What the `matrix_product` hook returns."""

from typing import Protocol

from torch import Tensor


class MatrixProduct(Protocol):
    def __call__(self, left: Tensor, right: Tensor, addend: Tensor | None, out: Tensor) -> Tensor:
        """Write `left @ right + addend` to `out`, which may be the addend, and return it."""
