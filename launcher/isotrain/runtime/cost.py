"""What the `estimate` hook reads and amends. Importing it imports no torch."""

from dataclasses import dataclass, field
from typing import Literal

Along = Literal["data", "context", "expert", "tensor", "next_stage", "previous_stage", "end_stages"]


@dataclass(slots=True)
class Memory:
    """Bytes of tensors on one rank's device at one moment."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0  # the optimizer's state, and the fp32 master weights
    activations: int = 0
    logits: int = 0  # what the output layer and the loss allocate
    buckets: int = 0  # the copies in which gradients are reduced
    buffers: int = 0  # gathered weights and other working copies

    @property
    def total(self) -> int:
        held = self.weights + self.gradients + self.optimizer
        return held + self.activations + self.logits + self.buckets + self.buffers


@dataclass(slots=True)
class Traffic:
    """Bytes that one rank sends in a step, and to whom."""

    along: Along
    bytes: int
    ring: bool = True  # all to the group's next rank; otherwise evenly to all its other ranks


@dataclass(slots=True)
class RankCost:
    """One rank's step. Plugins amend `passes`, `update`, `traffic` and `host` in place."""

    trained: int  # trainable elements of its stage and tensor shard, before ZeRO shards them
    micro_batches: int
    passes: Memory  # at a peak of the forward and backward passes
    update: Memory  # at the peak of what follows them
    # The core's keys: gradients, weights, tied, context, expert, tensor, next_stage and
    # previous_stage.
    traffic: dict[str, Traffic] = field(default_factory=dict)
    host: int = 0  # bytes that a rank on a GPU keeps in the host's memory
    layers: range = range(0)  # the transformer layers of its pipeline stage
    hidden_bytes: int = 0  # the size of one layer's input for one micro-batch
