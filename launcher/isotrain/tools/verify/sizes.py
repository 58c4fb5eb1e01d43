"""How far a cluster and a batch shrink. Each keeps every kind of split that it had."""

import math
from dataclasses import dataclass

SMALL_MODEL = 20_000_000  # parameters; a model with no more is left as it is
LARGEST_MODEL = 400_000_000  # parameters, after shrinking
_MOST_ROWS = 16  # A global batch of up to this many rows is left as it is.
_MICRO_BATCH = 2  # the smallest with padding
_PASSES = 2  # the fewest with accumulation


@dataclass(frozen=True)
class Ranks:
    hosts: int
    data: int
    tensor: int
    pipeline: int
    context: int = 1
    expert: int = 1

    @property
    def count(self) -> int:
        return self.data * self.context * self.expert * self.tensor * self.pipeline

    def __str__(self) -> str:
        axes = ("data", "context", "expert", "tensor", "pipeline")
        degrees = {axis: getattr(self, axis) for axis in axes}
        split = " x ".join(f"{name} {degree}" for name, degree in degrees.items() if degree > 1)
        where = f" on {self.hosts} hosts" if self.hosts > 1 else ""
        return f"{self.count} ranks{where} ({split})" if split else "1 rank"


def fewer_ranks(ranks: Ranks, most: int) -> Ranks:
    """At most `most` ranks, unless it takes more to keep each split."""
    if ranks.count <= most:
        return ranks
    tensor = _smallest_factor(ranks.tensor)  # divides whatever the real degree divides
    pipeline, data = min(ranks.pipeline, 2), min(ranks.data, 2)
    context, expert = min(ranks.context, 2), min(ranks.expert, 2)
    most //= context * expert
    data = min(ranks.data, max(data, most // (tensor * pipeline)))
    pipeline = min(ranks.pipeline, max(pipeline, most // (tensor * data)))
    # Hosts divide the outermost axis that is split, as they do in the real cluster.
    degrees = (pipeline, data, context, expert, tensor)
    outermost = next((degree for degree in degrees if degree > 1), 1)
    hosts = _smallest_factor(outermost) if ranks.hosts > 1 else 1
    return Ranks(hosts, data, tensor, pipeline, context, expert)


def smaller_batch(rows: int, micro_batch: int, real: Ranks, small: Ranks) -> tuple[int, int]:
    """The global batch and micro-batch, with padding and accumulation where they were."""
    # Only data and expert ranks divide a batch's rows among them.
    real_ranks, small_ranks = real.data * real.expert, small.data * small.expert
    if rows <= _MOST_ROWS and small_ranks == real_ranks:
        return rows, micro_batch
    share = math.ceil(rows / real_ranks)
    passes = min(math.ceil(share / micro_batch), max(_PASSES, small.pipeline + 1))
    micro_batch = min(micro_batch, share, _MICRO_BATCH)
    even = small_ranks * min(share, micro_batch * passes)
    if rows % real_ranks and small_ranks > 1:
        return even - 1, micro_batch  # The ranks' shares stay unequal.
    return even, micro_batch


def _smallest_factor(number: int) -> int:
    return next((factor for factor in range(2, number + 1) if number % factor == 0), 1)
