"""A frozen model on a rank: without plugins, and split as the trained model is."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from isotrain.data.batches.collate import MicroBatch
from isotrain.data.rows import IGNORE
from isotrain.distributed.deepspeed.zero3 import Sharder
from isotrain.distributed.splits.calls import forward_replaced
from isotrain.distributed.splits.shares import LayerShare
from isotrain.distributed.splits.split import split_model
from isotrain.distributed.splits.stage import place_stand_ins
from isotrain.model.attention.dispatch import Forward
from isotrain.model.frozen import describe_frozen
from isotrain.objectives.chunked import next_labels
from isotrain.objectives.cross_entropy import Head
from isotrain.objectives.products import products_for
from isotrain.runtime.build import load_weights, transformed_skeleton
from isotrain.runtime.job import FrozenFacts
from isotrain.runtime.run import Run


class FrozenModel:
    """Its methods run collectives, so every rank must build it and make the same calls."""

    def __init__(self, trained: Run, facts: FrozenFacts, sharder: Sharder | None = None) -> None:
        self._run = run = Run(
            trained.config,
            trained.dir,
            partial(describe_frozen, facts.role, facts.options),
            trained.device,
            grid=trained.grid,
            note=lambda text: None,
            phase=lambda text: trained.phase(f"{text} of the {facts.role}"),
            attention=facts.attention,
        )
        model = transformed_skeleton(run)
        split = split_model(model, run)
        model.requires_grad_(False).eval()
        load_weights(run, split.local_parameters, sharder=sharder)
        self._stage, self._head = split.stage, Head(**facts.head)
        self._forward = sharder.frozen_engine(model) if sharder else model
        if split.stage:
            place_stand_ins(split.stage, run.device)
            self._forward = partial(split.stage.forward, self._receive)

    @torch.no_grad()
    def pass_through_stages(self, batch: MicroBatch) -> "FrozenOutput | None":
        """Run a micro-batch ahead of the step. The last stage gets the output, on the host."""
        run, batch = self._run, batch.to(self._run.device)
        if self._stage and self._stage.last:
            output = self(batch)
            return replace(output, states=output.states.cpu())
        hidden = run.with_boundaries(self._forward, batch)(**batch.inputs, use_cache=False)
        dist.send_object_list([hidden.dtype], self._peer(1), run.grid.control_group)
        dist.send(hidden.contiguous(), self._peer(1))
        return None

    def __call__(self, batch: MicroBatch) -> "FrozenOutput":
        forward = self._run.with_boundaries(self._forward, batch)
        return frozen_output(self._run.model, self._head, forward, batch)

    def _receive(self, shape: torch.Size) -> torch.Tensor:
        dtype: list[Any] = [None]
        dist.recv_object_list(dtype, self._peer(-1), self._run.grid.control_group)
        hidden = torch.empty(shape, dtype=dtype[0], device=self._run.device)
        dist.recv(hidden, self._peer(-1))
        return hidden

    def _peer(self, offset: int) -> int:
        return self._run.grid.rank_at(self._run.grid.stage + offset)


@dataclass(frozen=True)
class FrozenOutput:
    """A frozen model's output layer, and its input at a micro-batch's labelled positions."""

    states: Tensor
    weight: Tensor
    bias: Tensor | None
    head: Head
    shard: LayerShare | None
    vocabulary: int

    def raw(self, part: slice, multiply: Any = None) -> Tensor:
        """The output layer's result, for this rank's share of the vocabulary."""
        states = self.states[part].to(self.weight.device, non_blocking=True)
        raw = products_for(self.weight, len(states), multiply).scores(states)
        return raw if self.bias is None else raw.add_(self.bias)

    def logits(self, raw: Tensor) -> Tensor:
        return self.head.logits(whole_vocabulary(raw, self.shard, self.vocabulary))


@torch.no_grad()
def frozen_output(model: Any, head: Head, forward: Forward, batch: MicroBatch) -> FrozenOutput:
    """Run a frozen model up to its output layer."""
    layer, found = model.get_output_embeddings(), []
    size = model.config.get_text_config().vocab_size

    def keep(hidden: Tensor) -> Tensor:
        states = hidden.flatten(0, 1).index_select(0, labelled_positions(batch))
        # ZeRO-3 releases a layer by emptying its parameters, but `.data` keeps the storage alive.
        weight, bias = layer.weight.data, None if layer.bias is None else layer.bias.data
        shard = getattr(layer, "vocabulary_shard", None)
        found.append(FrozenOutput(states, weight, bias, head, shard, size))
        return hidden.new_zeros(1, 1, size)

    with forward_replaced(layer, keep):
        forward(**batch.inputs, use_cache=False)
    return found.pop()


def labelled_positions(batch: MicroBatch) -> Tensor:
    return torch.nonzero_static(next_labels(batch).flatten() != IGNORE, size=batch.targets)[:, 0]


def whole_vocabulary(raw: Tensor, shard: LayerShare | None, vocabulary: int) -> Tensor:
    return shard.peers.join_features(raw, vocabulary) if shard else raw
