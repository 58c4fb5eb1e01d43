"""One optimizer step and one evaluation, with their results added up over all ranks."""

import math
import random
from typing import Any

import numpy as np
import torch

from isotrain.batches.loader import GlobalBatch, Loader
from isotrain.batches.order import Order
from isotrain.context.manager import Plugins
from isotrain.context.run import Run
from isotrain.data.rows import Rows
from isotrain.engine.interface import Engine
from isotrain.job import Job, Link
from isotrain.randomness import seed_of


class Steps:
    def __init__(self, run: Run, plugins: Plugins, engine: Engine, job: Job, link: Link) -> None:
        self._run, self._plugins, self._engine = run, plugins, engine
        self._job, self._link = job, link

    def loader(self, rows: Rows) -> Loader:
        run = self._run
        return Loader(
            rows,
            run.grid,
            self._job.agreement.micro_batch,
            lambda rows: self._plugins.chain(
                "transform_batch", "batch", batch=run.collator(rows), run=run
            ),
            lambda lengths: self._plugins.first("split_batch", lengths=lengths, run=run),
            run.micro_tokens,
            # With a mask, long rows stay apart.
            joined=self._plugins.declare("JOINS_ROWS") and run.attention != "mask",
        )

    def train(self, step: int, batch: GlobalBatch) -> dict[str, Any]:
        """The step's metrics. Its `grad_norm` is not finite if the weights were left alone."""
        config, state = self._run.config, self._engine.state
        rate = config.schedule.rate(config.optimizer.lr, step)
        state.set_learning_rate(rate)
        denominator = self._denominator(batch) or 1.0
        while True:
            self._seed(step)
            result = self._engine.train(batch.micro_batches, denominator)
            (loss,) = self._run.grid.add_up(result.loss_sum if self._run.grid.counts_loss else 0.0)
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
        }

    def evaluate(self) -> dict[str, Any] | None:
        """The evaluation's metrics; None if the run was asked to stop in the middle of it."""
        grid, metrics = self._run.grid, {}
        all_loss = all_weight = 0.0
        all_tokens = 0
        size = max(self._run.config.train.global_batch, grid.data_ranks)
        for name, rows in self._job.data.eval.items():
            order = Order(len(rows), size, seed=0, shuffle=False)
            requests = (order.step_rows(n) for n in range(1, order.steps_per_epoch + 1))
            loss = weight = 0.0
            for number, batch in enumerate(self.loader(rows).ahead(requests), 1):
                self._link.phase(f"step {self._run.step}, evaluation batch {number}")
                own = self._engine.evaluate(batch.micro_batches)
                added, stop = grid.add_up(own if grid.counts_loss else 0, self._link.stop_requested)
                if stop:
                    return None
                loss, weight = loss + added, weight + self._denominator(batch)
                all_tokens += batch.targets
            if name:
                metrics[f"eval_loss/{name}"] = loss / (weight or 1.0)
            all_loss, all_weight = all_loss + loss, all_weight + weight
        return {"eval_loss": all_loss / (all_weight or 1.0), "eval_tokens": all_tokens, **metrics}

    def _denominator(self, batch: GlobalBatch) -> float:
        chosen = self._plugins.first(
            "loss_denominator", rows=len(batch.indices), tokens=batch.targets, run=self._run
        )
        return float(batch.targets if chosen is None else chosen)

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
