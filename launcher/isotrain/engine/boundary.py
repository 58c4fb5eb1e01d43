"""What crosses between two pipeline stages: a header, then one tensor."""

from dataclasses import dataclass
from typing import Any

import torch
from deepspeed.runtime.pipe import p2p

from isotrain.parallel.collectives import exchange
from isotrain.parallel.transfer import StageTransfer

_HEADER = 8  # numbers: the type, the count of dimensions, and their sizes


@dataclass(frozen=True)
class Boundary:
    """Applies a transfer to hidden states, and the other way round to their gradients."""

    transfer: StageTransfer | None

    def pack(self, hidden: torch.Tensor) -> torch.Tensor:
        transfer, shape = self.transfer, hidden.shape
        if transfer is None:
            return hidden.contiguous()
        return exchange(
            hidden,
            forward=lambda whole: transfer.pack(whole).contiguous(),
            backward=lambda packed: transfer.unpack(packed, shape),
        )

    def unpack(self, received: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        transfer = self.transfer
        if transfer is None:
            return received
        # A layer may work in place, which autograd forbids on a view made by a custom function.
        return exchange(
            received,
            forward=lambda packed: transfer.unpack(packed, shape).detach(),
            backward=transfer.pack,
        )


def use_short_headers(engine: Any) -> None:
    """DeepSpeed's own take a kilobyte, and hold sizes in 32 bits, which a flat slice can pass."""

    def send(tensor: torch.Tensor, stage: int) -> None:
        numbers = [engine.DTYPE_TO_ID[tensor.dtype], tensor.dim(), *tensor.shape]
        if len(numbers) > _HEADER:
            raise ValueError(f"At most {_HEADER - 2} dimensions cross stages, not {tensor.dim()}.")
        numbers += [0] * (_HEADER - len(numbers))
        p2p.send(torch.tensor(numbers, dtype=torch.int64, device=engine.device), stage)

    def receive(stage: int) -> torch.Tensor:
        header = torch.empty(_HEADER, dtype=torch.int64, device=engine.device)
        p2p.recv(header, stage)
        dtype, dimensions, *sizes = header.tolist()
        return torch.empty(
            sizes[:dimensions], dtype=engine.ID_TO_DTYPE[dtype], device=engine.device
        )

    engine._send_tensor_meta, engine._recv_tensor_meta = send, receive
