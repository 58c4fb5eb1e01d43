"""What the loop asks of an engine, and what the plain and the pipeline engine have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from isotrain.data.batches.collate import MicroBatch
from isotrain.distributed.deepspeed.accumulation import GradientSums
from isotrain.distributed.deepspeed.state import EngineState
from isotrain.distributed.update import Update
from isotrain.model.parameter_shard import LocalParameter
from isotrain.runtime.run import Run
from isotrain.support.devices import free_bytes

_NO_MODULE = -1  # an id that no module has, since DeepSpeed numbers modules from 0


@dataclass(frozen=True)
class StepResult:
    loss_sum: float  # over this rank's rows; only ranks with `grid.counts_loss` need be right
    grad_norm: float  # of the whole model, before clipping; not finite if the step was skipped
    retry: bool = False  # whether the step must be run again, with new fixed-point scales


class Engine(ABC):
    def __init__(
        self, run: Run, engine: Any, local_parameters: Sequence[LocalParameter], update: Update
    ) -> None:
        self._run, self.deepspeed, self.update = run, engine, update
        _reduce_in_buckets(engine)
        self.sums = GradientSums(engine, engine.module.parameters())
        # Tied parameters, which both the first and the last stage of a pipeline train.
        self.shared = [
            local.parameter
            for local in local_parameters
            if local.shared and local.parameter.requires_grad
        ]
        self.state = EngineState(engine, local_parameters, run.grid)
        update.attach(self, local_parameters)

    @abstractmethod
    def train(self, batches: Sequence[MicroBatch], denominator: float) -> StepResult:
        """One optimizer step on the sum of all ranks' losses over `denominator`.

        A loss or gradient that is not finite leaves the weights and the optimizer as they were.
        """

    @abstractmethod
    def evaluate(self, batches: Sequence[MicroBatch]) -> float:
        """The summed loss of this rank's rows."""

    def stored_buffers(self) -> dict[str, torch.Tensor]:
        """The buffers that a checkpoint keeps. Every rank must call this."""
        run = self._run
        return {name: value for name, value in run.model.named_buffers() if name in run.own_buffers}

    @contextmanager
    def weights_resident(self) -> Iterator[None]:
        """Make ZeRO-3 keep each weight that it gathers, if there is room for the whole model.

        Generation would otherwise gather them all for each token. Every rank must call this.
        """
        run = self._run
        sharded = [p for p in run.model.parameters() if hasattr(p, "ds_id")]
        if sharded:
            needed = sum(parameter.ds_numel * parameter.itemsize for parameter in sharded)
            if run.grid.any(2 * needed > free_bytes(run.device, run.grid.devices))[0]:
                sharded = []
        for parameter in sharded:  # DeepSpeed releases no weight that some module is using.
            parameter.ds_active_sub_modules.add(_NO_MODULE)
        try:
            yield
        finally:
            for parameter in sharded:
                parameter.ds_active_sub_modules.discard(_NO_MODULE)
            if sharded:
                self.state.release_weights()

    @contextmanager
    def _around_step(self) -> Iterator[None]:
        self.update.before_passes()
        with ExitStack() as stack:
            for context in self._run.hook.wrap_step(run=self._run):
                stack.enter_context(context)
            yield
        self.update.unused.agree()


def _reduce_in_buckets(engine: Any) -> None:
    """Without ZeRO, DeepSpeed ignores the bucket size, and copies 500 million elements at once."""
    reduce, size = engine.buffered_allreduce_fallback, engine.zero_reduce_bucket_size()

    def in_buckets(grads: Any = None, elements_per_buffer: int = 0) -> None:
        reduce(grads, size)

    engine.buffered_allreduce_fallback = in_buckets
