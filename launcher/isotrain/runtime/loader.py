"""Loads this rank's micro-batches for each global batch, ahead of the step that needs them."""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from isotrain.data.batches.collate import MicroBatch
from isotrain.data.batches.micro import fewest_for_pipeline, group_by_length, group_by_tokens
from isotrain.data.rows import IGNORE, Ints, Rollout, Row, Rows
from isotrain.runtime.contracts import broken_contract
from isotrain.runtime.grid import Grid
from isotrain.runtime.run import Run
from isotrain.support.errors import Outage, PluginError
from isotrain.support.machine import usable_cores

_MOST_THREADS = 8  # Each loading thread holds a whole step's images in memory.


@dataclass(frozen=True)
class GlobalBatch:
    """One step's rows: the counts cover all ranks, the micro-batches are this rank's."""

    rows: Rows  # the whole set, of which `indices` selects this step's rows
    indices: Ints
    targets: int
    input_tokens: int
    micro_batches: list[MicroBatch]
    positions: list[list[int]]  # for each micro-batch, its rows' positions in `indices`
    rollout: Rollout | None = None  # if the task made the rows
    epoch: int = 0


@dataclass(frozen=True)
class Loader:
    rows: Rows
    grid: Grid
    micro_batch: int
    collate: Callable[[Sequence[Row]], MicroBatch]
    split: Callable[[Sequence[int]], Sequence[int] | None]
    micro_tokens: int | None = None  # if given, micro-batches are limited by tokens and not rows
    joined: bool = False  # whether `collate` lays rows end to end
    examples_per_row: int = 1  # if above 1, `collate` gives each example a line of its own
    threads: int = 1  # each thread loads a different step
    splitter: str = ""  # the third party's plugin behind `split`, whose shares are checked

    def load(self, epoch: int, indices: Ints) -> GlobalBatch:
        lengths = self.rows.lengths(indices).tolist()
        data_rank, data_ranks = self.grid.data_rank, self.grid.data_ranks
        most = math.ceil(len(indices) / data_ranks)
        share = self.split(lengths)
        if share is None:
            share = range(data_rank, len(indices), data_ranks)
            rows = [self.rows.row(int(index), epoch) for index in indices][data_rank::data_ranks]
        elif len(share) > most:
            raise self._bad_split(f"it gave one rank {len(share)} rows; the most is {most}")
        elif not all(0 <= position < len(indices) for position in share):
            raise self._bad_split(f"its positions must lie between 0 and {len(indices) - 1}")
        else:
            rows = [self.rows.row(int(indices[position]), epoch) for position in share]
        groups = self._groups(list(map(self._padded_length, rows)), most)
        micro_batches = []
        for group in groups:
            examples = ((share[n], k) for n in group for k in range(len(rows[n].segments) or 1))
            collated = self.collate([rows[number] for number in group])
            micro_batches.append(replace(collated, examples=tuple(examples)))
        targets = int(self.rows.targets(indices).sum())
        positions = [[share[number] for number in group] for group in groups]
        counts = targets, sum(lengths)
        return GlobalBatch(self.rows, indices, *counts, micro_batches, positions, epoch=epoch)

    def ahead(self, requests: Iterable[tuple[int, Ints]]) -> Iterator[GlobalBatch]:
        """Yield a batch for each (epoch, rows). The next ones load while the caller works."""
        pool = ThreadPoolExecutor(self.threads, "isotrain-loader")
        loading: deque[tuple[tuple[int, Ints], Future[GlobalBatch]]] = deque()
        try:
            for request in requests:
                loading.append((request, pool.submit(self.load, *request)))
                if len(loading) > self.threads:
                    yield self._finish_loading(*loading.popleft())
            while loading:
                yield self._finish_loading(*loading.popleft())
        finally:
            pool.shutdown(cancel_futures=True)

    def load_now(self, indices: Ints) -> GlobalBatch:
        (batch,) = self.ahead([(0, indices)])
        return batch

    def _finish_loading(
        self, request: tuple[int, Ints], loaded: Future[GlobalBatch]
    ) -> GlobalBatch:
        """Wait for a prefetched batch, and do the parts that need collectives on this thread."""
        # An outage that the loading thread met may be over by now, so load the batch again.
        had_outage = isinstance(loaded.exception(), Outage)
        batch = self.load(*request) if had_outage else loaded.result()
        if self.splitter:
            share = list(chain(*batch.positions))
            shares = dict(self.grid.gather_objects((self.grid.data_rank, share))).values()
            if sorted(chain(*shares)) != list(range(len(batch.indices))):
                raise self._bad_split("the ranks' shares must cover each row once")
        return self._with_fillers(batch)

    def _bad_split(self, fault: str) -> PluginError:
        return broken_contract(self.splitter, "split_batch", fault)

    def _padded_length(self, row: Row) -> int:
        if self.examples_per_row > 1 and not self.joined:
            return max(len(row.input_ids), len(row.segments) * max(row.segments, default=0))
        return len(row.input_ids)

    def _groups(self, lengths: list[int], most_rows: int) -> list[list[int]]:
        grid = self.grid
        if self.micro_tokens is None:
            return group_by_length(lengths, max(1, math.ceil(most_rows / self.micro_batch)))
        most = self.micro_tokens
        if grid.stages > 1:
            most = min(most, max(1, math.ceil(sum(lengths) / fewest_for_pipeline(grid.stages))))
        return group_by_tokens(lengths, most, self.joined) or [[]]

    def _with_fillers(self, batch: GlobalBatch) -> GlobalBatch:
        """Add empty micro-batches, since grouping by tokens gives the ranks unequal numbers."""
        if self.micro_tokens is None or self.grid.data_ranks == 1:
            return batch
        count = len(batch.micro_batches)
        missing = int(max(self.grid.gather(count))) - count
        batch.micro_batches.extend(self.collate([]) for _ in range(missing))
        batch.positions.extend([] for _ in range(missing))
        return batch


def loader_for(run: Run, rows: Rows) -> Loader:
    """The loader of these rows, with what the run's plugins do to its batches."""
    return Loader(
        rows,
        run.grid.by_rows,
        run.micro_batch,
        lambda rows: run.context_slice(_transformed(run, run.collator(rows))),
        partial(_split, run),
        run.micro_tokens,
        # With attention masks, rows are not joined into one long line.
        joined=run.plugins.any_has_trait("JOINS_ROWS") and run.attention != "mask",
        examples_per_row=run.task.examples_per_row,
        threads=_threads(run),
        splitter=" or ".join(run.plugins.third_party_implementers("split_batch")),
    )


def _transformed(run: Run, batch: MicroBatch) -> MicroBatch:
    def check(plugin: str, result: MicroBatch) -> None:
        found = int((run.task.targets(result.labels) != IGNORE).sum())
        # The loss is divided by the stored count, unless a plugin gives a denominator.
        if found != batch.targets and not run.plugins.implementers("loss_denominator"):
            fault = (
                f"it must keep a batch's {batch.targets:,} labelled tokens, by which the loss is "
                f"divided, and left {found:,}. To choose the tokens that train, give a Shape in "
                "data_shapes"
            )
            raise broken_contract(plugin, "transform_batch", fault)

    return run.plugins.chain("transform_batch", "batch", check=check, batch=batch, run=run)


def third_party_sees_batches(run: Run) -> bool:
    return any(map(run.plugins.third_party_implementers, ("transform_batch", "split_batch")))


def _threads(run: Run) -> int:
    """One thread prepares far fewer images than a GPU trains on. Pillow releases the GIL."""
    # A third party may count on getting the batches one at a time, and in order.
    hooked = third_party_sees_batches(run)
    if run.device.type != "cuda" or not (run.data and run.data.image_tokens) or hooked:
        return 1
    cores = usable_cores() // run.grid.devices
    return run.config.data.workers or max(1, min(cores, _MOST_THREADS))


def _split(run: Run, lengths: Sequence[int]) -> Sequence[int] | None:
    """A plugin assigns rows by data rank, so it gets the grid whose data ranks differ in rows."""
    if run.grid.by_rows is not run.grid:
        run = copy.copy(run)
        run.grid = run.grid.by_rows
    return run.hook.split_batch(lengths=lengths, run=run)
