"""What one micro-batch does to a rank's memory, as plain values."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter, as one tensor-parallel rank holds it."""

    elements: int
    bytes: int
    trained: bool
    group: int  # its parameter group in the optimizer
    tied: bool = False  # the first and the last stage each hold a copy


class Live(NamedTuple):
    """Bytes that the passes themselves allocate."""

    activations: int = 0
    logits: int = 0
    new_gradients: int = 0  # computed, and not yet handed to the engine


class Interval(NamedTuple):
    """The time from one event that concerns the engine to the next."""

    uses: tuple[Weight, ...] = ()  # a module starts to compute with these
    gradient: Weight | None = None  # or this weight's gradient is handed to the engine
    high: Live = Live()  # the peak, relative to the interval's start
    change: Live = Live()


@dataclass(frozen=True)
class Pass:
    intervals: tuple[Interval, ...]
    flops: int
    operations: int
    sent: Counter[str]  # bytes, by axis


@dataclass(frozen=True)
class Block:
    """A transformer layer, or what runs before or after the layers."""

    weights: tuple[Weight, ...]
    buffer_bytes: int
    forward: Pass
    backward: Pass


@dataclass(frozen=True)
class Trace:
    rows: int
    before: Block
    layers: tuple[Block, ...]
    after: Block
    hidden_bytes: int  # of what enters a layer, and so crosses between stages
    frozen: tuple["Trace", ...] = ()  # of the task's frozen models, which have no backward pass

    def stage(self, layers: range) -> list[Block]:
        first, last = layers.start == 0, layers.stop == len(self.layers)
        inner = self.layers[layers.start : layers.stop]
        return ([self.before] if first else []) + list(inner) + ([self.after] if last else [])
