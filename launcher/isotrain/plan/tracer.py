"""Runs a micro-batch through a model's sampled layers, and repeats them for the rest."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from isotrain.attention.routing import is_flash
from isotrain.loss.choice import build_loss
from isotrain.models.authorship import reader_of_masks
from isotrain.parallel.cut import add_up_partial_gradients
from isotrain.plan.fakes import Fakes, kernels_of
from isotrain.plan.recorder import BEFORE, Recorder
from isotrain.plan.sampling import SkippedLayer
from isotrain.plan.trace import Block, Pass, Trace, Weight
from isotrain.plan.traced_model import TracedModel
from isotrain.plan.workload import Workload


class Tracer:
    """Without `fakes`, the passes compute, on weights that all share one block of zeros."""

    def __init__(
        self,
        workload: Workload,
        traced_model: TracedModel,
        head: dict[str, float] | None,
        fakes: Fakes | None,
    ) -> None:
        self._workload, self._traced_model = workload, traced_model
        self._fakes = fakes
        self._recorder: Recorder
        self._answer: Any = None  # the latest layer's output
        self._hidden_bytes = 0
        model, layers = traced_model.model, traced_model.layers
        self._buffer_bytes = [_bytes(layer.buffers()) for layer in layers]
        self._other_buffer_bytes = _bytes(model.buffers()) - sum(self._buffer_bytes)
        self._layer_weights = [self._weights(layer.parameters()) for layer in layers]
        self._skip_layers()
        self._fill(self._fakes.like if self._fakes else _zeros_like(model, traced_model.run.device))
        if self._fakes and is_flash(model.config._attn_implementation):
            model.set_attn_implementation("sdpa")  # it saves the same, and needs no GPU
            traced_model.run.attention = "varlen"
        if traced_model.run.attention != "flash" and reader_of_masks(model):
            traced_model.run.attention = "mask"
        self._loss = build_loss(traced_model.run, traced_model.plugins, head)
        self._watch()

    def trace(self, rows: int, limit: int | None = None) -> Trace:
        """Raises MemoryError once the passes hold more than `limit` bytes."""
        traced_model, run = self._traced_model, self._traced_model.run
        batch = run.collate(self._workload.rows(rows))
        execute = self._fakes.call if self._fakes else self._call
        self._recorder = recorder = Recorder(len(traced_model.layers), execute, limit)
        traced_model.group.count = recorder.count_sent
        with ExitStack() as stack:
            stack.enter_context(_quiet())
            if self._fakes:
                stack.enter_context(kernels_of(self._workload.facts.device))
            stack.callback(setattr, self, "_answer", None)
            with recorder:
                loss = self._loss(traced_model.model, batch)
                recorder.start_backward()
                loss.backward()
                del loss
        return self._extrapolated(rows, recorder)

    def _call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._traced_model.run.device.type != "cuda":
            return operator(*args, **kwargs)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = operator(*args, **kwargs)
        self._recorder.workspace(torch.cuda.max_memory_allocated() - before)
        return result

    def _skip_layers(self) -> None:
        places = [
            (stack, index) for stack in self._traced_model.stacks for index in range(len(stack))
        ]
        for number, (stack, index) in enumerate(places):
            if self._traced_model.like[number] != number:
                stack[index] = SkippedLayer(stack[index], lambda: self._answer)
            else:
                enter = partial(self._enter_layer, number)
                stack[index].register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                last = index == len(stack) - 1
                stack[index].register_forward_hook(partial(self._leave_layer, number, last))

    def _enter_layer(self, number: int, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self._answer = None
        self._recorder.enter_layer(number)

    def _leave_layer(self, number: int, last: bool, layer: Any, args: Any, output: Any) -> None:
        if torch._C._current_autograd_node() is None:  # not a recomputation
            self._answer = None if last else output
            if number == 0:
                self._hidden_bytes = next(t for t in tree_leaves(output) if t is not None).nbytes
        self._recorder.leave_layer(number)

    def _fill(self, like: Callable[[Tensor], Tensor]) -> None:
        """Parameters stay the same objects, since wrappers and ties refer to them."""
        model, device = self._traced_model.model, self._traced_model.run.device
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

    def _watch(self) -> None:
        model = self._traced_model.model
        add_up_partial_gradients(self._traced_model.local_parameters, self._traced_model.peers)
        for module in model.modules():
            if own := tuple(module.parameters(recurse=False)):
                module.register_forward_pre_hook(lambda *_, own=own: self._recorder.use(own))
        for p in (p for p in model.parameters() if p.requires_grad):
            p.register_hook(lambda gradient, p=p: self._recorder.gradient_computed(p, gradient))
            p.register_post_accumulate_grad_hook(lambda p: self._recorder.gradient_stored(p))

    def _weights(self, parameters: Iterable[nn.Parameter]) -> tuple[Weight, ...]:
        return tuple(self._traced_model.weights[parameter] for parameter in parameters)

    def _extrapolated(self, rows: int, recorder: Recorder) -> Trace:
        traced_model, logs = self._traced_model, recorder.logs
        count, weights = len(traced_model.layers), traced_model.weights
        layers = []
        for number, like in enumerate(traced_model.like):
            own = self._layer_weights[number]
            forward, backward = logs[like, False, False], logs[like, False, True]
            if like == number:
                forward, backward = (
                    forward + logs[like, True, False],
                    logs[like, True, True] + backward,
                )
            renamed = dict(zip(self._layer_weights[like], own, strict=True))
            passes = (_renamed(log.as_pass(weights), renamed) for log in (forward, backward))
            layers.append(Block(own, self._buffer_bytes[number], *passes))

        first, last = (
            [logs[block, False, backward].as_pass(weights) for backward in (False, True)]
            for block in (BEFORE, count)
        )
        in_layers = {weight for own in self._layer_weights for weight in own}
        early, late = ({w for span in ends[0].spans for w in span.uses} for ends in (first, last))
        late |= {span.gradient for span in last[1].spans if span.gradient}
        outside = [weight for weight in weights.values() if weight not in in_layers]
        before = tuple(weight for weight in outside if weight in early or weight not in late)
        return Trace(
            rows,
            Block(before, self._other_buffer_bytes, *first),
            tuple(layers),
            Block(tuple(weight for weight in outside if weight in late), 0, *last),
            self._hidden_bytes,
            recorder.most_bytes,
        )


def _renamed(traced: Pass, names: dict[Any, Weight]) -> Pass:
    spans = (
        span._replace(
            uses=tuple(names.get(weight, weight) for weight in span.uses),
            gradient=names.get(span.gradient, span.gradient),
        )
        for span in traced.spans
    )
    return replace(traced, spans=tuple(spans))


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


@contextmanager
def _quiet() -> Iterator[None]:
    """The run itself will give the model's warnings, and an operator's error is raised anyway."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(level)
