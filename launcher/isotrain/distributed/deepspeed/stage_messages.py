"""What crosses between two pipeline stages: a header, then one tensor."""

from typing import Any

import torch
import torch.distributed as dist

from isotrain.distributed.splits.collectives import exchange
from isotrain.runtime.grid import Grid
from isotrain.runtime.hooks import StageTransfer

_HEADER = 8  # integers: the dtype, the number of dimensions, and their sizes
_TAG = 1  # keeps headers apart from tensors, which use the same process group on the CPU


def pack(transfer: StageTransfer | None, hidden: torch.Tensor) -> torch.Tensor:
    """Pack hidden states with a plugin's transfer, and unpack their gradients on the way back."""
    if transfer is None:
        return hidden.contiguous()
    shape = hidden.shape
    return exchange(
        hidden,
        forward=lambda whole: transfer.pack(whole).contiguous(),
        backward=lambda packed: transfer.unpack(packed, shape),
    )


def unpack(transfer: StageTransfer | None, sent: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    if transfer is None:
        return sent
    # A layer may work in place, which autograd forbids on a view made by a custom function.
    return exchange(
        sent, forward=lambda packed: transfer.unpack(packed, shape).detach(), backward=transfer.pack
    )


class Headers:
    """Replaces DeepSpeed's tensor headers, which take a kilobyte and hold sizes in 32 bits.

    Ours travel between CPUs, since reading a header off a GPU would wait for all its queued work.
    """

    def __init__(self, engine: Any, grid: Grid) -> None:
        self._engine, self._grid = engine, grid
        self._sending: list[Any] = []
        engine._send_tensor_meta, engine._recv_tensor_meta = self._send, self._receive

    def finish(self) -> None:
        while self._sending:
            self._sending.pop().wait()

    def _send(self, tensor: torch.Tensor, stage: int) -> None:
        numbers = [self._engine.DTYPE_TO_ID[tensor.dtype], tensor.dim(), *tensor.shape]
        if len(numbers) > _HEADER:
            raise ValueError(f"At most {_HEADER - 2} dimensions cross stages, not {tensor.dim()}.")
        header = torch.tensor(numbers + [0] * (_HEADER - len(numbers)), dtype=torch.int64)
        group = self._grid.control_group
        self._sending.append(dist.isend(header, self._grid.rank_at(stage), group, _TAG))

    def _receive(self, stage: int) -> torch.Tensor:
        header, engine = torch.empty(_HEADER, dtype=torch.int64), self._engine
        dist.recv(header, self._grid.rank_at(stage), self._grid.control_group, _TAG)
        dtype, dimensions, *sizes = header.tolist()
        return torch.empty(
            sizes[:dimensions], dtype=engine.ID_TO_DTYPE[dtype], device=engine.device
        )
