"""What carries a tensor from one pipeline stage to its neighbour."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import torch


class StageTransfer(Protocol):
    """Packs hidden states on their way forward, and their gradients on the way back.

    Both methods run outside autograd, and all ranks of a tensor group call them in one order.
    """

    def pack(self, tensor: torch.Tensor) -> torch.Tensor:
        """What to send. Its shape and floating-point type may depend only on the tensor's."""

    def unpack(self, packed: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """The tensor of this shape, from what the neighbour's `pack` returned."""
