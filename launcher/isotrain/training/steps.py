"""One optimizer step and one evaluation, with their results added up over all ranks."""

import math
import random
from typing import Any

import numpy as np
import torch

from isotrain.batches.loader import GlobalBatch
from isotrain.context.manager import Plugins
from isotrain.context.run import Run
from isotrain.engine.interface import Engine
from isotrain.job import Job, Link
from isotrain.loss.task_loss import take_metrics
from isotrain.randomness import seed_of
from isotrain.training import evaluation, feeding


class Steps:
    def __init__(self, run: Run, plugins: Plugins, engine: Engine, job: Job, link: Link) -> None:
        self._run, self._plugins, self._engine = run, plugins, engine
        self._job, self._link = job, link

    def train(self, step: int, batch: GlobalBatch) -> dict[str, Any]:
        """The step's metrics. Its `grad_norm` is not finite if the weights were left alone."""
        config, state = self._run.config, self._engine.state
        rate = config.schedule.rate(config.optimizer.lr, step)
        state.set_learning_rate(rate)
        denominator = feeding.denominator(self._run, self._plugins, batch) or 1.0
        while True:
            self._seed(step)
            result = self._engine.train(batch.micro_batches, denominator)
            (loss,) = self._run.grid.add_up(result.loss_sum if self._run.grid.counts_loss else 0.0)
            task_metrics = take_metrics(self._run, denominator)
            overflowed = math.isfinite(loss) and not math.isfinite(result.grad_norm)
            # fp16 has lowered its scale. Skipping these rows would make the run depend on luck.
            if not (overflowed and state.loss_scale_can_fall):
                break
        return {
            "step": step,
            "loss": loss / denominator,
            "grad_norm": result.grad_norm,
            "lr": rate,
            "tokens": batch.targets,
            "input_tokens": batch.input_tokens,
            **task_metrics,
        }

    def evaluate(self) -> dict[str, Any]:
        job = self._job
        return evaluation.evaluate(
            self._run,
            self._plugins,
            job.data.eval,
            job.agreement.micro_batch,
            self._engine.evaluate,
            lambda: self._link.stop_requested,
        )

    def _seed(self, step: int) -> None:
        """Each step's random state follows from its number, so a resume has none to restore.

        The ranks of a tensor group share it, since they must drop the same activations.
        """
        run = self._run
        seed = seed_of("step", run.config.train.seed, step, run.grid.data_rank, run.grid.stage)
        torch.default_generator.manual_seed(seed)
        if run.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
