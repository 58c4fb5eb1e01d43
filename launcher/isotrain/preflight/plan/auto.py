"""Resolves `auto` options that depend on memory: by a plan, then by real passes on every rank."""

import gc
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from isotrain.config.convert import flatten, mark_of
from isotrain.config.options import Mark
from isotrain.model.description import ModelDescription
from isotrain.preflight.plan.fitting import (
    Fitting,
    leaves_rows_open,
    memory_choices,
    settings_of,
    spare_in,
)
from isotrain.preflight.plan.predict import Planner
from isotrain.preflight.plan.ranking import Speeds, rank_layouts
from isotrain.preflight.plan.workload import Layout, Workload, less_reserve
from isotrain.runtime.job import Job
from isotrain.runtime.plugin_manager import Plugins
from isotrain.runtime.run import Run
from isotrain.runtime.runs import memory_limit
from isotrain.runtime.runs.memory_limit import Fit
from isotrain.support.devices import free_bytes
from isotrain.support.errors import UserError
from isotrain.support.out_of_memory import MEMORY_ADVICE, is_out_of_memory
from isotrain.support.quantities import format_size

_ONE_ROW_ADVICE = "\n".join(
    line for line in MEMORY_ADVICE.splitlines() if "micro_batch" not in line
)


def plan_fit(job: Job, description: ModelDescription, skeleton: Any, plugins: Plugins) -> Job:
    """The job with `agreement.micro_batch` and `.choice`, where the config leaves them open."""
    config, rows = job.config, job.agreement.micro_batch
    offered, rows_open = any(memory_choices(config, plugins, skeleton)), leaves_rows_open(config)
    if not (offered or rows_open):
        return job
    planner = Planner(Workload.of_job(job, description))
    fitting = Fitting(planner, config, plugins)
    try:
        choice = fitting.planned_choice()
        rows = fitting.planned_rows(choice) if rows_open else rows
    except UserError:  # The model cannot be traced, so the ranks start from the least memory.
        choice = len(fitting.choices) - 1
        rows = 1 if rows_open else rows
    if rows:
        settled = replace(job.agreement, micro_batch=rows, choice=choice if offered else None)
        return replace(job, agreement=settled)
    one_row = planner.predict(fitting.layout(choice))
    speeds = Speeds.usual(job.facts.device, config.train.precision)
    others = rank_layouts(planner, config, speeds, 1)
    raise UserError(
        f"train.micro_batch=auto: one row of {job.data.longest:,} tokens needs "
        f"{format_size(one_row.peak_bytes)}, and a device has "
        f"{format_size(one_row.usable_bytes)} for tensors.",
        f"This layout fits: {' '.join(others[0].overrides)}" if others else _ONE_ROW_ADVICE,
    )


def confirm_fit(job: Job, run: Run) -> None:
    """Give the run the micro-batch and the options that fit on all ranks. Every rank calls this.

    The trial passes run on a separate model and use no collectives, so a pass that runs out of
    memory harms nothing.
    """
    config, planned = job.config, job.agreement
    run.micro_batch, run.micro_tokens = planned.micro_batch, config.train.micro_tokens
    rows_open = leaves_rows_open(config)
    if not rows_open and planned.choice is None:
        if run.rank == 0:
            memory_limit.clear_fallback(run.dir)
        return
    rows, layout = planned.micro_batch, _layout_of(job)
    stored = memory_limit.stored_limit(run.dir, layout) if run.rank == 0 else None
    limit = run.grid.gather_objects(stored)[0] or Fit(config.rows_per_step, 0)
    with _restoring_state(run.device):
        trials = _Trials(job, run)
        choice = trials.fastest_choice(guess=planned.choice or 0)
        choice = int(max(limit.choice, *run.grid.gather(choice)))
        if rows_open:
            rows = min(limit.rows, trials.most_rows(choice, guess=rows))
        del trials.planner  # This frees the trials' model.
    found = run.grid.gather(rows)
    if not (rows := int(min(found))):
        raise UserError(
            f"train.micro_batch=auto: one row of {job.data.longest:,} tokens does not fit in the "
            f"memory that is free on rank {found.index(0)}.\n{_ONE_ROW_ADVICE}"
        )
    run.config, run.micro_batch = trials.layout(choice).config, rows
    notes = [
        f"The trial of memory leaves out what {name} does to the model. {error}"
        for name, error in trials.left_out.items()
    ]
    chosen = settings_of(trials.choices[choice])
    notes += [f"{key}=auto is {value}." for key, value in chosen.items()]
    if rows_open:
        words = f"{rows}, for rows of up to {job.data.longest:,} tokens"
        if not run.task.encoder_decoder:  # otherwise the lengths of the labels are not known ahead
            run.micro_tokens = rows * job.data.longest
            words += f". Shorter rows share those {run.micro_tokens:,} tokens"
        notes.append(f"train.micro_batch=auto is {words}.")
    if trials.failure:
        notes.append(f"The plan decides alone, since no pass could be tried: {trials.failure}")
    if stored:
        notes.append(
            f"More ran out of memory before. To try again, delete {run.dir / memory_limit.FILE}."
        )
    if run.rank == 0:
        smaller = _smaller(Fit(rows, choice), rows_open, len(trials.choices) - 1)
        memory_limit.set_fallback(run.dir, layout, smaller)
        for note in notes:
            run.note(note)


def _layout_of(job: Job) -> dict[str, Any]:
    """The key of a stored memory limit. A limit found on one layout says nothing about another."""
    values = flatten(job.config)
    layout = {key: v for key, v in values.items() if mark_of(job.config, key) is Mark.LAYOUT}
    return {key: value for key, value in layout.items() if not key.startswith("cluster.")} | {
        "ranks": job.config.cluster.world_size,
        "device_bytes": job.facts.device_bytes,
        "model": job.identity["model"],
        "longest_row": job.data.longest,
    }


def _smaller(fit: Fit, rows_open: bool, leanest: int) -> Fit | None:
    """What to try after running out of memory: half the rows, or else a leaner choice."""
    if rows_open and fit.rows > 1:
        return Fit(fit.rows // 2, fit.choice)
    if fit.choice < leanest:
        return Fit(fit.rows, math.ceil((fit.choice + leanest) / 2))
    return None


class _Trials(Fitting):
    """Finds what fits by real passes on this rank's device.

    A pass runs only the traced layers, on blank weights, and is abandoned once it passes the limit.
    The other layers and the engine's buffers are added as in a plan.
    """

    def __init__(self, job: Job, run: Run) -> None:
        workload = Workload.of_job(job, run.description)
        # Other programs may hold a part of the device.
        free = free_bytes(run.device, job.config.cluster.devices)
        free = less_reserve(free, "cuda") if run.device.type == "cuda" else free
        workload = replace(workload, usable_bytes=min(workload.usable_bytes, free))
        super().__init__(Planner(workload, run.device, run.rank), job.config, run.plugins)
        self._run = run
        self.left_out: dict[str, str] = {}
        self.failure: str | None = None  # why a pass could not run, if not for lack of memory

    def fastest_choice(self, guess: int) -> int:
        found = super().fastest_choice(guess)
        return guess if self.failure else found

    def most_rows(self, choice: int, guess: int) -> int:
        found = super().most_rows(choice, guess)
        return guess if self.failure else found

    def spare_bytes(self, layout: Layout, share: float, rough: bool = False) -> float:
        if self.failure:
            return -math.inf
        self._run.phase(f"trying micro-batches of {layout.rows} rows")
        try:
            tried = self.planner.predict(layout)
        except Exception as error:
            if not is_out_of_memory(error):
                self.failure = f"{type(error).__name__}: {error}"
        else:
            self.left_out.update(tried.left_out)
            return spare_in(tried.stages[self._run.grid.stage], tried.usable_bytes, share)
        _release_memory(self._run.device)  # The traceback held the pass's tensors until here.
        return -math.inf


@contextmanager
def _restoring_state(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
    _release_memory(device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def _release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
