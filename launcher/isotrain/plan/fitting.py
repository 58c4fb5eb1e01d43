"""Chooses `train.micro_batch=auto`: first by the plan, then by real passes on every rank."""

import gc
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import psutil
import torch

from isotrain.errors import UserError
from isotrain.hooks.manager import Plugins
from isotrain.job import Job, Link
from isotrain.launch.failures import MEMORY_ADVICE, is_out_of_memory
from isotrain.plan.predict import Layout, Planner
from isotrain.plan.search import largest_fitting
from isotrain.plan.workload import Workload, less_reserve, usable_bytes
from isotrain.preflight import machine
from isotrain.training.run import Run


def planned_micro_batch(planner: Planner, layout: Layout) -> int:
    """The most rows that fit by the plan; 0 if one does not."""

    def fits(rows: int, rough: bool = False) -> bool:
        return planner.predict(replace(layout, rows=rows), rough=rough).fits

    most = layout.most_rows
    # A step of one micro-batch may fit where smaller ones do not: no gradients wait beside it.
    if fits(most, rough=True) and fits(most):
        return most
    guess = largest_fitting(lambda rows: fits(rows, rough=True), most, 1)
    return largest_fitting(fits, most, guess)


def confirm_micro_batch(job: Job, run: Run, plugins: Plugins, link: Link) -> Job:
    """The job with the micro-batch that fits on all ranks. They all call this, before the engine.

    The passes run on a model of their own and talk to no other rank, so one that runs out of
    memory harms nothing.
    """
    layout = Layout(job.config, plugins, job.agreement.micro_batch)
    if job.config.train.micro_batch != "auto":
        return job
    with _leaving_no_trace(run.device):
        own = _try_sizes(job, run, layout, link)
    sizes = [0] * run.world_size
    sizes[run.rank] = own
    found = run.grid.add_up(*sizes)
    agreed = int(min(found))
    if not agreed:
        raise UserError(
            f"train.micro_batch=auto: one row of {job.data.longest:,} tokens does not fit in the "
            f"memory that is free on rank {found.index(0)}.\n{advice_for_one_row()}"
        )
    if run.rank == 0:
        run.note(
            f"train.micro_batch=auto is {agreed}, for rows of up to {job.data.longest:,} tokens."
        )
    return replace(job, agreement=replace(job.agreement, micro_batch=agreed))


def advice_for_one_row() -> str:
    return "\n".join(line for line in MEMORY_ADVICE.splitlines() if "micro_batch" not in line)


def _try_sizes(job: Job, run: Run, layout: Layout, link: Link) -> int:
    workload = Workload.of_job(job, run.description)
    workload = replace(workload, usable_bytes=_room(job, run.device))
    planner = Planner(workload, real_on=run.device, rank=run.rank)
    left_out: dict[str, str] = {}

    def fits(rows: int) -> bool:
        link.phase(f"trying micro-batches of {rows} rows")
        try:
            tried = planner.predict(replace(layout, rows=rows))
        except Exception as error:
            if not is_out_of_memory(error):
                raise UserError(
                    f"train.micro_batch=auto could not try {rows} rows before training starts "
                    f"({type(error).__name__}: {error}). Give train.micro_batch a number."
                ) from error
        else:
            left_out.update(tried.left_out)
            return tried.stages[run.grid.stage].peak.total <= tried.usable_bytes
        _release_memory(run.device)  # only now has the error let go of the pass's tensors
        return False

    found = largest_fitting(fits, layout.most_rows, layout.rows)
    for name, error in left_out.items() if run.rank == 0 else ():
        run.note(f"train.micro_batch=auto leaves out what {name} does to the model. {error}")
    return found


def _room(job: Job, device: torch.device) -> int:
    """Bytes for tensors on this rank's device, of which other programs may hold a part."""
    config = job.config
    size = machine.device_bytes(config, job.facts.device)
    usable = usable_bytes(config, replace(job.facts, device_bytes=size))
    if device.type == "cuda":
        return min(usable, less_reserve(torch.cuda.mem_get_info(device)[0], "cuda"))
    return min(usable, psutil.virtual_memory().available // config.cluster.devices)


@contextmanager
def _leaving_no_trace(device: torch.device) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
    _release_memory(device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def _release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
