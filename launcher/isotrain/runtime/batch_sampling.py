"""Runs the batch sampler on a run's ranks."""

from collections.abc import Callable, Sequence
from itertools import count, groupby
from typing import Any

from isotrain.model.batch_sampler import BatchSampler, Group, suits, trial
from isotrain.model.sampling import Line, Sample, SampleRequest
from isotrain.runtime.run import Run
from isotrain.runtime.stock_generation import passes_need_all_ranks, rounding_of
from isotrain.support.devices import free_bytes, kernel_device

_MOST_LINES = {"cpu": 64, "cuda": 256}
_FIXED_LINES = 32  # in a batch that must be the same on every layout
_CACHE_SHARE = 0.4  # of the free memory; the cache is allocated a quarter ahead
_PASSES_BETWEEN_CHECKS = 32


def can_sample_in_batches(run: Run, model: Any, lines: Sequence[Line]) -> bool:
    """Every rank must call this, and gets the same answer."""
    if not suits(model, _longest(lines)):
        return False
    state = run.state("batch sampler")
    if "bytes_per_token" not in state:
        try:
            found = trial(model, run.device, rounding_of(run))
        except (TypeError, ValueError, IndexError):  # The model does not take such a pass.
            found = None
        state["model"] = model
        state["bytes_per_token"] = None if run.grid.any(not found)[0] else found
    return bool(state["bytes_per_token"])


def is_proven_for(run: Run, longest: int) -> bool:
    """Whether the trial has passed, and holds for lines of up to this many tokens."""
    state = run.state("batch sampler")
    return bool(state.get("bytes_per_token")) and suits(state["model"], longest)


def batch_samples(
    run: Run,
    model: Any,
    lines: Sequence[Line],
    batch: int | None,
    between_batches: Callable[[], None],
) -> dict[int, Sample]:
    """This rank's samples, by number."""
    grid = run.grid
    groups = [list(same) for _, same in groupby(lines, lambda line: line.request.prompt_ids)]
    if run.keeps_shapes:
        most_lines = batch or _FIXED_LINES
        size = max(1, most_lines // max(map(len, groups)))
        shares = [groups[start : start + size] for start in range(0, len(groups), size)]
    else:
        most_lines = batch or _lines_that_fit(run, lines)
        # The lines of a batch all read as much of the cache as the longest does.
        groups.sort(key=lambda group: -len(group[0].request.prompt_ids))
        shares = [groups[rank :: grid.data_ranks] for rank in range(grid.data_ranks)]
    own = shares[grid.data_rank :: grid.data_ranks]
    _sample(run, model, own, most_lines, between_batches)
    return {number: line.sample for number, line in enumerate(lines) if line.sample.token_ids}


def _sample(
    run: Run,
    model: Any,
    shares: Sequence[Sequence[Group]],
    most_lines: int,
    between_batches: Callable[[], None],
) -> None:
    in_step, sampler = passes_need_all_ranks(run), None
    samplers = (BatchSampler(model, run.device, share, most_lines) for share in shares if share)
    for number in count():
        if not (sampler and sampler.is_busy):
            sampler = next(samplers, None)
        is_check = number % _PASSES_BETWEEN_CHECKS == 0
        if is_check:
            between_batches()
        if (in_step or is_check) and not run.grid.any(sampler is not None)[0]:
            return
        if sampler:
            sampler.step()
        elif in_step:  # The other ranks need this one in their collectives.
            filler = Line(SampleRequest([0], 1, [], 0))
            BatchSampler(model, run.device, [[filler]], 1).step()


def _lines_that_fit(run: Run, lines: Sequence[Line]) -> int:
    """The ranks agree on it, since those of a tensor split must run the same batches."""
    line_bytes = _longest(lines) * run.state("batch sampler")["bytes_per_token"]
    free = free_bytes(run.device, run.grid.devices)
    return int(min(run.grid.gather(lines_within(free, line_bytes, kernel_device(run.device)))))


def lines_within(free: int, line_bytes: int, device_type: str) -> int:
    """How many lines the sampler writes at once, with this many bytes of memory free."""
    return max(1, min(int(_CACHE_SHARE * free / line_bytes), _MOST_LINES[device_type]))


def _longest(lines: Sequence[Line]) -> int:
    return max(len(line.request.prompt_ids) + line.request.max_tokens for line in lines)
