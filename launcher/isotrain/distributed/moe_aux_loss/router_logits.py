"""Carries the routers' logits to a pipeline's last stage, which takes the balance loss.

They travel in one message with the hidden states, and their gradients come back the same way. Only
their sizes go from host to host, since reading those off a GPU would wait for all its work.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.utils.output_capturing import _active_collector

from isotrain.distributed.moe_aux_loss.by_example import earlier_routing
from isotrain.distributed.splits.regions import decoder_layers
from isotrain.distributed.splits.stage import Stage
from isotrain.runtime.grid import Grid

_TAG = 2
_HEADER = 10  # numbers: the logits' three sizes, the hidden state's dimensions, and their sizes

Shapes = tuple[torch.Size, torch.Size]  # of the hidden state and the logits


class Routing:
    def __init__(self, stage: Stage, grid: Grid) -> None:
        self._grid, self._sending = grid, list[Any]()
        self._own: list[Tensor] = []
        if not stage.last and (layers := decoder_layers(stage.model)):
            layers[stage.layers.stop].register_forward_pre_hook(self._collect)

    def arrived(self, received: Tensor, first: bool) -> Tensor:
        """Take the earlier stages' logits out of the message, and return the hidden state."""
        logits: tuple[Tensor, ...] = ()
        if not first:
            header, peer = torch.empty(_HEADER, dtype=torch.int64), self._peer(-1)
            dist.recv(header, peer, self._grid.control_group, _TAG)
            sizes = header.tolist()
            shapes = torch.Size(sizes[4 : 4 + sizes[3]]), torch.Size(sizes[:3])
            received, stacked = _Arrive.apply(received, shapes)
            logits = tuple(stacked)
        earlier_routing.set(logits)
        return received

    def leaving(self, packed: Tensor) -> Tensor:
        logits = [one.flatten(0, -2).float() for one in (*earlier_routing.get(), *self._own)]
        self._own = []
        earlier_routing.set(())
        stacked = torch.stack(logits) if logits else packed.new_zeros(0, 0, 0, dtype=torch.float32)
        sizes = [*stacked.shape, packed.dim(), *packed.shape]
        header = torch.tensor(sizes + [0] * (_HEADER - len(sizes)))
        self._sending.append(dist.isend(header, self._peer(1), self._grid.control_group, _TAG))
        return _Leave.apply(packed, stacked)

    def finish(self) -> None:
        earlier_routing.set(())
        while self._sending:
            self._sending.pop().wait()

    def _peer(self, way: int) -> int:
        return self._grid.rank_at(self._grid.stage + way)

    def _collect(self, *_: Any) -> None:
        """The pass is about to end, and transformers would forget what it has recorded."""
        self._own = list(_active_collector.get()["router_logits"])


def _joined(hidden: Tensor, logits: Tensor) -> Tensor:
    """The logits keep their fp32 bits, under the hidden state's type."""
    return torch.cat([logits.flatten().view(hidden.dtype), hidden.flatten()])


def _apart(message: Tensor, shapes: Shapes) -> tuple[Tensor, Tensor]:
    logits, hidden = message.split([len(message) - shapes[0].numel(), shapes[0].numel()])
    return hidden.view(shapes[0]), logits.view(torch.float32).view(shapes[1])


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, logits: Tensor) -> Tensor:
        ctx.shapes = hidden.shape, logits.shape
        return _joined(hidden, logits)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return _apart(gradient, ctx.shapes)


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: Tensor, shapes: Shapes) -> tuple[Tensor, Tensor]:
        hidden, logits = _apart(message, shapes)
        # A layer may work in place, which autograd forbids on a view made by a custom function.
        return hidden.detach(), logits.detach()

    @staticmethod
    def backward(ctx: Any, of_hidden: Tensor, of_logits: Tensor) -> tuple[Tensor, None]:
        return _joined(of_hidden, of_logits), None
