"""Runs a micro-batch through a model's sampled layers, and repeats them for the rest."""

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from isotrain.data.batches.collate import MicroBatch
from isotrain.distributed.splits.cut import add_up_partial_gradients
from isotrain.model.attention.dispatch import is_flash
from isotrain.model.authorship import third_party_mask_reader
from isotrain.objectives.choice import objective_for
from isotrain.objectives.cross_entropy import Head
from isotrain.objectives.frozen_model import FrozenOutput, frozen_output
from isotrain.preflight.plan.fakes import Fakes, kernels_of
from isotrain.preflight.plan.recorder import BEFORE, Recorder
from isotrain.preflight.plan.sampled_layers import SkippedLayer
from isotrain.preflight.plan.trace import Block, Trace, Weight
from isotrain.preflight.plan.traced_model import TracedModel
from isotrain.preflight.plan.workload import Workload


class Tracer:
    """Without `fakes`, the passes compute, on weights that all share one block of zeros."""

    def __init__(
        self, workload: Workload, traced: TracedModel, fakes: Fakes | None, frozen: list["Tracer"]
    ) -> None:
        self._frozen = frozen
        self._output: FrozenOutput | None = None  # the latest, if this traces a frozen model
        self._workload, self.traced, self._fakes = workload, traced, fakes
        self._traces: dict[int, Trace] = {}  # by rows
        self._recorder: Recorder
        self._layer_output: Any = None  # the latest, which a skipped layer returns
        self._hidden_bytes = 0
        model, layers = traced.model, traced.layers
        self._buffer_bytes = [_bytes(layer.buffers()) for layer in layers]
        self._other_buffer_bytes = _bytes(model.buffers()) - sum(self._buffer_bytes)
        self._layer_weights = [self._weights(layer.parameters()) for layer in layers]
        self._skip_layers()
        self._fill(self._fakes.like if self._fakes else _zeros_like(model, traced.run.device))
        if self._fakes and is_flash(model.config._attn_implementation):
            model.set_attn_implementation("sdpa")  # It saves the same tensors, and needs no GPU.
            traced.run.attention = "varlen"
        may_mask = traced.run.attention != "flash" and traced.run.grid.context_ranks == 1
        if may_mask and third_party_mask_reader(model):
            traced.run.attention = "mask"
        run = traced.run
        run.frozen_models = {tracer._workload.role: tracer._latest_output for tracer in frozen}
        run.objective = objective_for(run)
        self._loss = run.objective.build_loss(workload.head)
        self._register_hooks()

    def trace(self, rows: int, limit: float) -> Trace:
        """Raises MemoryError once the passes hold more than `limit` bytes."""
        if rows in self._traces:
            return self._traces[rows]
        traced, run = self.traced, self.traced.run
        frozen = tuple(tracer.trace(rows, limit) for tracer in self._frozen)
        self._output = None
        batch = run.context_slice(run.collator(self._workload.rows(rows))).to(run.device)
        self._recorder = Recorder(len(traced.layers), self._fakes, run.device.type, limit)
        for axis, group in traced.groups.items():
            group.count = partial(self._recorder.count_sent, axis)
        with ExitStack() as stack:
            # Logs add nothing: the real run shows the model's warnings, and errors are raised.
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.ERROR)
            if self._fakes:
                stack.enter_context(kernels_of(run.device_type))
            stack.callback(setattr, self, "_layer_output", None)
            with self._recorder:
                self._run_passes(batch)
        self._traces[rows] = replace(self._extrapolated(rows), frozen=frozen)
        return self._traces[rows]

    def _latest_output(self, batch: MicroBatch) -> FrozenOutput | None:
        return self._output

    def _run_passes(self, batch: MicroBatch) -> None:
        model, run = self.traced.model, self.traced.run
        if self._workload.role:
            forward = run.with_boundaries(model, batch)
            self._output = frozen_output(model, Head(**self._workload.head or {}), forward, batch)
            return
        loss = self._loss(model, batch)
        self._recorder.start_backward()
        loss.backward()

    def _skip_layers(self) -> None:
        places = [(stack, index) for stack in self.traced.stacks for index in range(len(stack))]
        for number, (stack, index) in enumerate(places):
            if self.traced.representatives[number] != number:
                stack[index] = SkippedLayer(stack[index], lambda: self._layer_output)
            else:
                enter = partial(self._enter_layer, number)
                stack[index].register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                last = index == len(stack) - 1
                stack[index].register_forward_hook(partial(self._leave_layer, number, last))

    def _enter_layer(self, number: int, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self._layer_output = None
        self._recorder.enter_layer(number)

    def _leave_layer(self, number: int, last: bool, layer: Any, args: Any, output: Any) -> None:
        if torch._C._current_autograd_node() is None:  # not a recomputation
            self._layer_output = None if last else output
            if number == 0:
                self._hidden_bytes = next(t for t in tree_leaves(output) if t is not None).nbytes
        self._recorder.leave_layer(number)

    def _fill(self, like: Callable[[Tensor], Tensor]) -> None:
        """Parameters stay the same objects, since wrappers and ties refer to them."""
        model, device = self.traced.model, self.traced.run.device
        for parameter in model.parameters():
            filled = like(parameter).requires_grad_(parameter.requires_grad)
            if self._fakes:
                vars(filled)["_is_param"] = True
            else:
                filled = nn.Parameter(filled, parameter.requires_grad)
            vars(filled).update(vars(parameter))
            torch.utils.swap_tensors(parameter, filled)
        for module in model.modules():
            for name, buffer in module._buffers.items():
                if buffer is not None:
                    module._buffers[name] = like(buffer) if buffer.is_meta else buffer.to(device)

    def _register_hooks(self) -> None:
        model = self.traced.model
        add_up_partial_gradients(self.traced.local_parameters, self.traced.peers)
        for module in model.modules():
            is_leaf = getattr(module, "_z3_leaf", False)  # ZeRO-3 gathers a leaf module whole.
            if used := self._weights(module.parameters(recurse=is_leaf)):
                module.register_forward_pre_hook(lambda *_, used=used: self._recorder.use(used))
        for p in model.parameters():
            if not p.requires_grad:
                continue
            weight = self.traced.weights[p]
            p.register_hook(lambda grad, w=weight: self._recorder.gradient_computed(w, grad))
            p.register_post_accumulate_grad_hook(lambda p: self._recorder.gradient_stored(p))

    def _weights(self, parameters: Iterable[nn.Parameter]) -> tuple[Weight, ...]:
        return tuple(self.traced.weights[parameter] for parameter in parameters)

    def _extrapolated(self, rows: int) -> Trace:
        logs, layers = self._recorder.logs, []
        for number, sampled in enumerate(self.traced.representatives):
            weights = self._layer_weights[number]
            forward, backward = logs[sampled, False, False], logs[sampled, False, True]
            if sampled == number:  # What ran between this layer and the next is counted only once.
                forward += logs[sampled, True, False]
                backward = logs[sampled, True, True] + backward
            renamed = dict(zip(self._layer_weights[sampled], weights, strict=True))
            passes = forward.as_pass(renamed), backward.as_pass(renamed)
            layers.append(Block(weights, self._buffer_bytes[number], *passes))

        first, last = (
            [logs[block, False, backward].as_pass({}) for backward in (False, True)]
            for block in (BEFORE, len(layers))
        )
        in_layers = {weight for weights in self._layer_weights for weight in weights}
        # Outside the layers, a weight belongs to the block that uses it: before, after or both.
        early = {weight for interval in first[0].intervals for weight in interval.uses}
        late = {weight for interval in last[0].intervals for weight in interval.uses}
        late |= {interval.gradient for interval in last[1].intervals if interval.gradient}
        outside = [weight for weight in self.traced.weights.values() if weight not in in_layers]
        before = tuple(weight for weight in outside if weight in early or weight not in late)
        return Trace(
            rows,
            Block(before, self._other_buffer_bytes, *first),
            tuple(layers),
            Block(tuple(weight for weight in outside if weight in late), 0, *last),
            self._hidden_bytes,
        )


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _zeros_like(model: nn.Module, device: torch.device) -> Callable[[Tensor], Tensor]:
    largest = max(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    zeros = torch.zeros(largest, dtype=torch.uint8, device=device)
    storage = zeros.untyped_storage()

    def blank(like: torch.Tensor) -> torch.Tensor:
        strides = torch.empty(like.shape, device="meta").stride()
        return zeros.new_empty(0, dtype=like.dtype).set_(storage, 0, like.shape, strides)

    return blank
