"""Runs part of an unmodified model.

A stage calls the model's own forward, so masks and positions are made as usual. The layers of
other stages are empty; the received hidden state goes in at the first layer that is real, and
the pass ends after the last.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn

from isotrain.distributed.splits.calls import change_input, forward_replaced, hidden_in
from isotrain.model.moe_aux_loss import SWITCH, asks_for_aux_loss
from isotrain.support.errors import UserError

# Takes the hidden state's shape, and returns the hidden state that the previous stage sent.
Receive = Callable[[torch.Size], torch.Tensor]


class Stage:
    """One pipeline stage. Creating it cuts the model in place, and frees other stages' weights."""

    def __init__(self, model: Any, layers: nn.ModuleList, own_layers: range) -> None:
        self.model, self.layers = model, own_layers
        self.first, self.last = own_layers.start == 0, own_layers.stop == len(layers)
        self._receive: Receive | None = None
        self._running = False
        before, after = _outer_parameters(model, layers)
        self.shared = before & after if self.first or self.last else set()
        kept = {p for index in own_layers for p in layers[index].parameters()}
        if self.first:
            kept |= before
        if self.last:
            kept |= after
        self.parameters = kept
        self.own_layers = nn.ModuleList(layers[index] for index in own_layers)
        for index, layer in enumerate(layers):
            if index not in own_layers:
                layers[index] = _Earlier(layer) if index < own_layers.start else _Later(layer)
        # The model's code may still read other stages' parameters, so zeros stand in for them.
        # They are plain attributes, which `parameters()` and `state_dict()` do not list.
        self.stand_ins = []
        for module, name, parameter in _slots(model):
            if parameter not in kept:
                module._parameters[name] = None
                self.stand_ins.append(vars(module).setdefault(name, _stand_in(parameter)))
        if not self.first:
            change_input(layers[own_layers.start], self._received, first=True)
            if isinstance(embedding := model.get_input_embeddings(), nn.Embedding):
                vars(embedding)["forward"] = _without_lookup(embedding)
        model.register_forward_pre_hook(self._check_caller, prepend=True)

    def forward(self, receive: Receive | None, /, **inputs: Any) -> Any:
        """The hidden state for the next stage; on the last stage, the model's output."""
        self._receive, self._running = receive, True
        try:
            return self.model(**inputs)
        except _StageEnd as end:
            return end.hidden
        finally:
            self._receive, self._running = None, False

    @torch.compiler.disable
    def _received(self, local: torch.Tensor) -> torch.Tensor:
        assert self._receive is not None
        return self._receive(local.shape)

    def _check_caller(self, *_: Any) -> None:
        if not self._running:
            raise RuntimeError(
                f"With parallel.pipeline this rank holds only layers {self.layers.start} to "
                f"{self.layers.stop - 1}, so the model cannot be called outside a step."
            )


class _StageEnd(Exception):
    def __init__(self, hidden: torch.Tensor) -> None:
        self.hidden = hidden


class _Absent(nn.Module):
    """Another stage's layer, without parameters.

    It keeps the plain attributes by which a model picks a layer's mask, and the stored buffers,
    since rank 0 saves those for the whole model.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        for holder in (*reversed(type(layer).__mro__), layer):
            for key, value in vars(holder).items():
                if isinstance(value, str | int | float | None) and not key.startswith("_"):
                    setattr(self, key, value)
        for key, buffer in layer.named_buffers(recurse=False):
            if key not in layer._non_persistent_buffers_set:
                self.register_buffer(key, buffer)
        for key, child in layer.named_children():
            self.add_module(key, _Absent(child))


class _Earlier(_Absent):
    @torch.compiler.disable
    def forward(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        return hidden_in(arguments, keywords).detach().as_subclass(_Placeholder)


class _Later(_Absent):
    @torch.compiler.disable
    def forward(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        raise _StageEnd(hidden_in(arguments, keywords))


class _Placeholder(torch.Tensor):
    """Stands for a layer's result, whether the model expects a tensor or a tuple around one."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __getitem__(self, index: Any) -> Any:
        return self if isinstance(index, int) else super().__getitem__(index)


def _slots(model: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    """Every place that holds a parameter. A tied one has several."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            yield module, name, parameter


def _stand_in(parameter: torch.Tensor) -> nn.Parameter:
    """Zeros of the same shape, which take the room of one element."""
    zero = torch.zeros((), dtype=parameter.dtype, device="cpu")
    return nn.Parameter(zero.expand(parameter.shape), requires_grad=False)


def place_stand_ins(stage: Stage, device: torch.device) -> None:
    for stand_in in stage.stand_ins:
        stand_in.data = stand_in.new_zeros((), device=device).expand(stand_in.shape)


def _without_lookup(embedding: nn.Embedding) -> Callable[..., torch.Tensor]:
    """Later stages need only the output's shape, and a split embedding would start a collective."""
    width, weight = embedding.embedding_dim, embedding.weight
    return lambda ids, *_, **__: torch.zeros(
        *ids.shape, width, dtype=weight.dtype, device=ids.device
    )


def _outer_parameters(
    model: nn.Module, layers: nn.ModuleList
) -> tuple[set[nn.Parameter], set[nn.Parameter]]:
    """The parameters that are needed before the layers, and those needed after them."""
    inner = set(layers.modules())
    enclosing = {module for module in model.modules() if layers in module.modules()}
    early = {
        part for module in _called_before(model, layers) - enclosing for part in module.modules()
    }
    before, after = set(), set()
    for module, _, parameter in _slots(model):
        if module in inner:
            continue
        if module in early or module in enclosing:
            before.add(parameter)
        if module not in early:
            after.add(parameter)
    _refuse_ties_between_layers(model, layers, before | after)
    return before, after


def _refuse_ties_between_layers(
    model: nn.Module, layers: nn.ModuleList, outer: set[nn.Parameter]
) -> None:
    users = Counter(outer)
    for layer in layers.children():
        users.update(layer.parameters())
    for name, parameter in model.named_parameters():
        if users[parameter] > 1:
            raise UserError(
                f"{name} belongs to more than one layer, and a stage holds only its own. "
                "Use parallel.pipeline=1, and parallel.zero to save memory."
            )


def _called_before(model: Any, layers: nn.ModuleList) -> set[nn.Module]:
    """Run two tokens up to the first layer, without weights, and see which modules take part."""
    called: set[nn.Module] = set()
    inner = set(layers.modules())
    # transformers hooks the routers in the first pass that records them, which this must not be.
    unrecorded = {SWITCH: False} if asks_for_aux_loss(model.config) else {}
    with ExitStack() as undo, torch.no_grad(), torch.random.fork_rng(devices=[]):
        for module, name, parameter in _slots(model):
            if module not in inner:
                module._parameters[name] = _stand_in(parameter)
                undo.callback(module._parameters.__setitem__, name, parameter)
        for module in set(model.modules()) - inner:
            undo.enter_context(module.register_forward_pre_hook(lambda m, _: called.add(m)))
        if isinstance(embedding := model.get_input_embeddings(), nn.Embedding):
            undo.enter_context(forward_replaced(embedding, _without_lookup(embedding)))
        undo.callback(layers.__setitem__, 0, layers[0])
        layers[0] = _Later(layers[0])
        with suppress(_StageEnd):
            model(input_ids=torch.zeros(1, 2, dtype=torch.long), use_cache=False, **unrecorded)
    return called
