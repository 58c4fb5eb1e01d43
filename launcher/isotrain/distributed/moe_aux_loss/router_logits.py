"""Carries the router logits to a pipeline's last stage, which computes the balance loss.

They travel in one message with the hidden states, and their gradients come back the same way. Their
sizes travel between CPUs, since reading sizes off a GPU would wait for all its queued work.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.utils.output_capturing import _active_collector

from isotrain.distributed.moe_aux_loss.by_example import earlier_logits
from isotrain.distributed.splits.regions import decoder_layers
from isotrain.distributed.splits.stage import Stage
from isotrain.runtime.grid import Grid

_TAG = 2
_HEADER = 10  # integers: the logits' three sizes, the hidden state's dimensions, and their sizes

Shapes = tuple[torch.Size, torch.Size]  # of the hidden state and the logits


class RouterLogitsRelay:
    def __init__(self, stage: Stage, grid: Grid) -> None:
        self._grid, self._sending = grid, list[Any]()
        self._stage_logits: list[Tensor] = []
        if not stage.last and (layers := decoder_layers(stage.model)):
            layers[stage.layers.stop].register_forward_pre_hook(self._collect)

    def receive(self, received: Tensor, first: bool) -> Tensor:
        """Take the earlier stages' logits out of the message, and return the hidden state."""
        logits: tuple[Tensor, ...] = ()
        if not first:
            header, peer = torch.empty(_HEADER, dtype=torch.int64), self._peer(-1)
            dist.recv(header, peer, self._grid.control_group, _TAG)
            sizes = header.tolist()
            shapes = torch.Size(sizes[4 : 4 + sizes[3]]), torch.Size(sizes[:3])
            received, stacked = _Unpack.apply(received, shapes)
            logits = tuple(stacked)
        earlier_logits.set(logits)
        return received

    def send(self, packed: Tensor) -> Tensor:
        """Return one message with the hidden state and all logits so far, and send its sizes."""
        logits = [*earlier_logits.get(), *self._stage_logits]
        logits = [layer.flatten(0, -2).float() for layer in logits]
        self._stage_logits = []
        earlier_logits.set(())
        stacked = torch.stack(logits) if logits else packed.new_zeros(0, 0, 0, dtype=torch.float32)
        sizes = [*stacked.shape, packed.dim(), *packed.shape]
        header = torch.tensor(sizes + [0] * (_HEADER - len(sizes)))
        self._sending.append(dist.isend(header, self._peer(1), self._grid.control_group, _TAG))
        return _Pack.apply(packed, stacked)

    def finish(self) -> None:
        earlier_logits.set(())
        while self._sending:
            self._sending.pop().wait()

    def _peer(self, offset: int) -> int:
        return self._grid.rank_at(self._grid.stage + offset)

    def _collect(self, *_: Any) -> None:
        """Keep the recorded logits, since transformers drops them when this stage's pass ends."""
        self._stage_logits = list(_active_collector.get()["router_logits"])


def _pack(hidden: Tensor, logits: Tensor) -> Tensor:
    """One flat tensor of the hidden state's dtype, in which the logits keep their fp32 bits."""
    return torch.cat([logits.flatten().view(hidden.dtype), hidden.flatten()])


def _unpack(message: Tensor, shapes: Shapes) -> tuple[Tensor, Tensor]:
    logits, hidden = message.split([len(message) - shapes[0].numel(), shapes[0].numel()])
    return hidden.view(shapes[0]), logits.view(torch.float32).view(shapes[1])


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, logits: Tensor) -> Tensor:
        ctx.shapes = hidden.shape, logits.shape
        return _pack(hidden, logits)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return _unpack(gradient, ctx.shapes)


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: Tensor, shapes: Shapes) -> tuple[Tensor, Tensor]:
        hidden, logits = _unpack(message, shapes)
        # A layer may work in place, which autograd forbids on a view made by a custom function.
        return hidden.detach(), logits.detach()

    @staticmethod
    def backward(ctx: Any, hidden_grad: Tensor, logits_grad: Tensor) -> tuple[Tensor, None]:
        return _pack(hidden_grad, logits_grad), None
