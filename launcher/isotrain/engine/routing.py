"""Carries the routers' logits to a pipeline's last stage, which takes the balance loss.

They go from host to host beside the hidden states, and their gradients come back the same way.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.utils.output_capturing import _active_collector

from isotrain.grid import Grid
from isotrain.loss.balance import earlier_routing
from isotrain.parallel.regions import decoder_layers
from isotrain.parallel.stage import Stage

_TAG = 2


class Routing:
    def __init__(self, stage: Stage, grid: Grid) -> None:
        self._grid, self._sending = grid, list[Any]()
        self._own: list[Tensor] = []
        if not stage.last and (layers := decoder_layers(stage.model)):
            layers[stage.layers.stop].register_forward_pre_hook(self._collect)

    def arrived(self, received: Tensor, first: bool) -> Tensor:
        """Take the earlier stages' logits, and tie their gradient to the hidden state's."""
        logits: tuple[Tensor, ...] = ()
        if not first:
            received, stacked = _Arrive.apply(received, self)
            logits = tuple(stacked)
        earlier_routing.set(logits)
        return received

    def leaving(self, packed: Tensor) -> Tensor:
        logits = [one.flatten(0, -2).float() for one in (*earlier_routing.get(), *self._own)]
        self._own = []
        earlier_routing.set(())
        return _Leave.apply(
            packed, torch.stack(logits) if logits else packed.new_zeros(0, 0, 0), self
        )

    def finish(self) -> None:
        earlier_routing.set(())
        while self._sending:
            self._sending.pop().wait()

    def send(self, tensor: Tensor, way: int) -> None:
        peer, group = self._grid.rank_at(self._grid.stage + way), self._grid.control_group
        for part in (torch.tensor(tensor.shape), tensor.detach().float().contiguous().cpu()):
            if part.numel():
                self._sending.append(dist.isend(part, peer, group, _TAG))

    def receive(self, way: int, device: torch.device) -> Tensor:
        peer, group = self._grid.rank_at(self._grid.stage + way), self._grid.control_group
        dist.recv(shape := torch.empty(3, dtype=torch.int64), peer, group, _TAG)
        if (tensor := torch.empty(shape.tolist())).numel():
            dist.recv(tensor, peer, group, _TAG)
        return tensor.to(device)

    def _collect(self, *_: Any) -> None:
        """The pass is about to end, and transformers would forget what it has recorded."""
        self._own = list(_active_collector.get()["router_logits"])


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Tensor, logits: Tensor, routing: Routing) -> Tensor:
        ctx.routing = routing
        routing.send(logits, 1)
        return packed.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, ctx.routing.receive(1, gradient.device), None


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, received: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        ctx.routing = routing
        return received.detach(), routing.receive(-1, received.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, of_logits: Tensor) -> tuple[Tensor, None]:
        ctx.routing.send(of_logits, -1)
        return gradient, None
