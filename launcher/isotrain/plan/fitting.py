"""Settles what is left to memory: first by the plan, then by real passes on every rank.

The plugins' choices come first, and take the fastest with which the smallest micro-batch fits,
since saving memory costs more time than a larger micro-batch gains. `auto` then takes what is left.
"""

import gc
import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch

from isotrain.batches.micro import fewest_for_pipeline
from isotrain.config.schema import Config
from isotrain.context.manager import Plugins
from isotrain.context.run import Run
from isotrain.errors import UserError
from isotrain.job import Job, Link
from isotrain.machine import free_memory
from isotrain.out_of_memory import MEMORY_ADVICE, is_out_of_memory
from isotrain.plan.choices import Choice, memory_choices, shown, with_choice
from isotrain.plan.predict import Layout, Planner
from isotrain.plan.search import largest_fitting
from isotrain.plan.workload import Workload, less_reserve, usable_bytes
from isotrain.probes import machine


def leaves_rows_open(config: Config) -> bool:
    return config.train.micro_batch == "auto" and config.train.micro_tokens is None


def smallest_layout(config: Config, plugins: Plugins, length: int) -> Layout:
    """With the rows of this length that the config asks for, or one where it leaves that open."""
    layout, train = Layout(config, plugins, 1), config.train
    if train.micro_tokens:
        return replace(layout, rows=min(layout.most_rows, math.ceil(train.micro_tokens / length)))
    return layout if train.micro_batch == "auto" else layout.evened(train.micro_batch)


@dataclass(frozen=True)
class Fitting:
    smallest: Layout
    choices: list[Choice]

    @classmethod
    def of(cls, config: Config, plugins: Plugins, workload: Workload) -> "Fitting":
        smallest = smallest_layout(config, plugins, workload.length)
        return cls(smallest, memory_choices(config, plugins, workload.skeleton))

    @property
    def most_rows(self) -> int:
        stages = self.smallest.config.parallel.pipeline
        return max(1, self.smallest.most_rows // fewest_for_pipeline(stages))

    def layout(self, choice: int, rows: int | None = None) -> Layout:
        config = with_choice(self.smallest.config, self.choices[choice])
        return replace(self.smallest, config=config, rows=rows or self.smallest.rows)

    def first_choice(self, fits: Callable[[Layout], bool], guess: int) -> int:
        """The fastest that fits, or else the leanest."""
        count = len(self.choices)
        if count == 1:
            return 0
        fitting = largest_fitting(lambda n: fits(self.layout(count - n)), count, count - guess)
        return count - max(1, fitting)

    def planned_choice(self, planner: Planner) -> int:
        def excess(choice: int) -> int:
            prediction = planner.predict(self.layout(choice))
            return prediction.peak_bytes - prediction.usable_bytes

        last = len(self.choices) - 1
        if last == 0 or (fastest := excess(0)) <= 0:
            return 0
        if (leanest := excess(last)) > 0:
            return last
        guess = math.ceil(last * fastest / (fastest - leanest))
        return self.first_choice(lambda layout: planner.predict(layout).fits, guess)

    def planned_rows(self, planner: Planner, choice: int) -> int:
        """The most that fit by the plan; 0 if one does not."""

        def fits(rows: int, rough: bool = False) -> bool:
            return planner.predict(self.layout(choice, rows), rough=rough).fits

        most = self.most_rows
        # A step of one micro-batch may fit where smaller ones do not: no gradients wait beside it.
        if fits(most, rough=True) and fits(most):
            return most
        guess = largest_fitting(lambda rows: fits(rows, rough=True), most, 1)
        return largest_fitting(fits, most, guess)


def confirm_fit(job: Job, run: Run, plugins: Plugins, link: Link) -> Job:
    """Settle on what fits on all ranks, in the job and the run. They all call this first.

    The passes run on a model of their own and talk to no other rank, so one that runs out of
    memory harms nothing.
    """
    config, planned = job.config, job.agreement
    run.micro_tokens = config.train.micro_tokens
    if not leaves_rows_open(config) and planned.choice is None:
        return job
    rows = planned.micro_batch
    with _leaving_no_trace(run.device):
        workload = Workload.of_job(job, run.description)
        workload = replace(workload, usable_bytes=_room(job, run.device))
        fitting, trials = Fitting.of(config, plugins, workload), _Trials(workload, run, link)
        choice = int(max(run.grid.gather(fitting.first_choice(trials.fits, planned.choice or 0))))
        if leaves_rows_open(config):
            most = fitting.most_rows
            rows = largest_fitting(lambda n: trials.fits(fitting.layout(choice, n)), most, rows)
        notes = trials.close()
    found = run.grid.gather(rows)
    if not (rows := int(min(found))):
        raise UserError(
            f"train.micro_batch=auto: one row of {job.data.longest:,} tokens does not fit in the "
            f"memory that is free on rank {found.index(0)}.\n{advice_for_one_row()}"
        )
    run.config = fitting.layout(choice).config
    notes += [f"{key}=auto is {value}." for key, value in shown(fitting.choices[choice]).items()]
    if leaves_rows_open(config):
        size = f"{rows}, for rows of up to {job.data.longest:,} tokens"
        if run.task.aligned:  # otherwise the lengths of the labels are not known ahead
            run.micro_tokens = rows * job.data.longest
            size += f". Shorter rows share those {run.micro_tokens:,} tokens"
        notes.append(f"train.micro_batch=auto is {size}.")
    for note in notes if run.rank == 0 else ():
        run.note(note)
    return replace(job, agreement=replace(planned, micro_batch=rows))


def advice_for_one_row() -> str:
    return "\n".join(line for line in MEMORY_ADVICE.splitlines() if "micro_batch" not in line)


class _Trials:
    """Real passes on this rank's device.

    A pass runs only the traced layers, on blank weights, and is abandoned once it passes the limit.
    The other layers and the engine's buffers are added as in a plan.
    """

    def __init__(self, workload: Workload, run: Run, link: Link) -> None:
        self._planner = Planner(workload, real_on=run.device, rank=run.rank)
        self._run, self._link = run, link
        self._left_out: dict[str, str] = {}

    def fits(self, layout: Layout) -> bool:
        self._link.phase(f"trying micro-batches of {layout.rows} rows")
        try:
            tried = self._planner.predict(layout)
        except Exception as error:
            if not is_out_of_memory(error):
                raise UserError(
                    f"A micro-batch of {layout.rows} rows could not be tried before training "
                    f"({type(error).__name__}: {error}). Give train.micro_batch a number, and "
                    "likewise any plugin's option that is auto."
                ) from error
        else:
            self._left_out.update(tried.left_out)
            return tried.stages[self._run.grid.stage].peak.total <= tried.usable_bytes
        _release_memory(self._run.device)  # only now has the error let go of the pass's tensors
        return False

    def close(self) -> list[str]:
        """Let go of the trials' model, and return what the user should know."""
        del self._planner
        return [
            f"The trial of memory leaves out what {name} does to the model. {error}"
            for name, error in self._left_out.items()
        ]


def _room(job: Job, device: torch.device) -> int:
    """Bytes for tensors on this rank's device, of which other programs may hold a part."""
    config = job.config
    size = machine.device_bytes(config, job.facts.device)
    usable = usable_bytes(config, replace(job.facts, device_bytes=size))
    if device.type == "cuda":
        return min(usable, less_reserve(torch.cuda.mem_get_info(device)[0], "cuda"))
    return min(usable, free_memory() // config.cluster.devices)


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
