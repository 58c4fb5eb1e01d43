"""Records what a forward and backward pass allocate, compute and send, block by block."""

import bisect
import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from isotrain.preflight.plan.fakes import Fakes
from isotrain.preflight.plan.trace import Interval, Live, Pass, Weight

aten = torch.ops.aten

ACTIVATIONS, LOGITS, NEW_GRADIENTS = range(3)  # positions in `Live`
BEFORE = -1  # the block before the layers; the one after them is numbered `layers`


@dataclass(eq=False)
class _Allocation:
    bytes: int
    part: int


class _Change(NamedTuple):
    allocation: _Allocation
    sign: int


class _Place(NamedTuple):
    block: int
    between: bool = False  # after this layer and before the next, so outside any layer
    weights: tuple[Weight, ...] = ()


@dataclass
class Log:
    events: list[_Change | Interval] = field(default_factory=list)  # an Interval marks its start
    flops: int = 0
    operations: int = 0
    sent: Counter[str] = field(default_factory=Counter)

    def __add__(self, later: "Log") -> "Log":
        counts = (self.flops + later.flops, self.operations + later.operations)
        return Log(self.events + later.events, *counts, self.sent + later.sent)

    def as_pass(self, renamed: Mapping[Any, Weight]) -> Pass:
        """`renamed` maps a traced layer's weights to those of a layer that it stands for."""
        intervals = []
        start, level, high = Interval(), [0, 0, 0], [0, 0, 0]
        for event in (*self.events, Interval()):
            if isinstance(event, _Change):
                level[event.allocation.part] += event.sign * event.allocation.bytes
                if sum(level) > sum(high):
                    high = list(level)
                continue
            uses = tuple(renamed.get(weight, weight) for weight in start.uses)
            gradient = renamed.get(start.gradient, start.gradient)
            intervals.append(Interval(uses, gradient, Live(*high), Live(*level)))
            start, level, high = event, [0, 0, 0], [0, 0, 0]
        return Pass(tuple(intervals), self.flops, self.operations, self.sent)


class Recorder(TorchDispatchMode):
    """Without `fakes`, the operators really run on `device`. It raises above `limit` bytes."""

    def __init__(self, layers: int, fakes: Fakes | None, device: str, limit: float) -> None:
        super().__init__()
        self.logs: dict[tuple[int, bool, bool], Log] = defaultdict(Log)  # block, between, backward
        self._layers, self._fakes, self._device = layers, fakes, device
        self._bytes, self._limit = 0, limit
        self._live: dict[int, _Allocation] = {}
        self._place = _Place(BEFORE)
        self._next_place: _Place | None = None
        # Autograd numbers its nodes in order of creation, so a node's number gives its place.
        self._numbers: list[int] = []
        self._places: list[_Place] = []
        self._backward = self._paused = False
        self._move(self._place)

    def enter_layer(self, layer: int) -> None:
        if not self._backward:
            self._move(_Place(layer))

    def leave_layer(self, layer: int) -> None:
        """The place changes only at the next operator, so that freeing the input counts here."""
        if not self._backward:
            last = layer == self._layers - 1
            self._next_place = _Place(self._layers) if last else _Place(layer, between=True)
            self._note_place(self._next_place)

    def use(self, weights: tuple[Weight, ...]) -> None:
        self._settle_place()
        if not self._backward:
            self._move(self._place._replace(weights=weights))
        self._log.events.append(Interval(weights))

    def start_backward(self) -> None:
        self._move(_Place(self._layers))
        self._backward = True

    def gradient_computed(self, weight: Weight, gradient: Tensor) -> None:
        """From here on the gradient belongs to the engine, whose memory `EngineModel` counts."""
        key = gradient.untyped_storage()._cdata
        if key in self._live and self._live[key].bytes == gradient.nbytes:
            self._live[key].part = NEW_GRADIENTS
            self._free(key)
        self._log.events.append(Interval(gradient=weight))
        self._paused = True

    def gradient_stored(self, parameter: nn.Parameter) -> None:
        parameter.grad = None
        self._paused = False

    def count_sent(self, axis: str, size: int) -> None:
        self._settle_place()
        self._log.sent[axis] += size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        self._settle_place()
        result = self._execute(func, args, kwargs)
        if self._paused or func.is_view:
            return result
        log = self._log
        log.operations += 1
        if self._fakes or self._device == "cpu":  # A GPU's trial is asked only about memory.
            log.flops += _flops(func.overloadpacket, args, kwargs, result)
        if not any(returned.alias_info for returned in func._schema.returns):
            for leaf in tree_leaves(result):
                if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
                    self._allocate(leaf.untyped_storage())
        return result

    def _execute(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._fakes:
            return self._fakes.call(operator, args, kwargs)
        if self._device != "cuda":
            return operator(*args, **kwargs)
        # A kernel may take a workspace and give it back, which no tensor shows.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = operator(*args, **kwargs)
        workspace = _Allocation(torch.cuda.max_memory_allocated() - before, self._part)
        self._log.events += [_Change(workspace, 1), _Change(workspace, -1)]
        return result

    @property
    def _log(self) -> Log:
        return self.logs[self._place.block, self._place.between, self._backward]

    @property
    def _part(self) -> int:
        return LOGITS if self._place.block == self._layers else ACTIVATIONS

    def _move(self, place: _Place) -> None:
        self._place, self._next_place = place, None
        self._note_place(place)

    def _note_place(self, place: _Place) -> None:
        self._numbers.append(torch._C._autograd._get_sequence_nr())
        self._places.append(place)

    def _settle_place(self) -> None:
        if self._next_place:
            self._place, self._next_place = self._next_place, None
        node = torch._C._current_autograd_node() if self._backward else None
        if node is None or node._sequence_nr() >= self._numbers[-1]:
            return
        place = self._places[bisect.bisect_right(self._numbers, node._sequence_nr()) - 1]
        if place is not self._place:
            self._place = place
            if place.weights:
                self._log.events.append(Interval(place.weights))

    def _allocate(self, storage: torch.UntypedStorage) -> None:
        key = storage._cdata
        if key in self._live:
            return
        self._live[key] = allocation = _Allocation(storage.nbytes(), self._part)
        self._log.events.append(_Change(allocation, 1))
        weakref.finalize(storage, self._free, key).atexit = False
        self._bytes += allocation.bytes
        if self._bytes > self._limit:
            raise MemoryError(f"the pass needs more than {self._limit:,} bytes")

    def _free(self, key: int) -> None:
        if allocation := self._live.pop(key, None):
            self._bytes -= allocation.bytes
            self._log.events.append(_Change(allocation, -1))


def _flops(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    # torch has no formula for the CPU's attention, and 2.11's refuses grouped-query attention.
    if operator.__name__.startswith("_scaled_dot_product"):
        backward = operator.__name__.endswith("backward")
        query, key = args[1:3] if backward else args[:2]
        return int((10 if backward else 4) * query.numel() * key.shape[2])
    if operator in flop_registry:
        return int(flop_registry[operator](*args, **kwargs, out_val=result))
    # torch has no formulas for these.
    if operator is aten.addmm_:
        return int(2 * result.numel() * args[1].shape[-1])
    if operator is aten._grouped_mm:
        return int(2 * args[0].numel() * args[1].shape[-1])
    return 0
