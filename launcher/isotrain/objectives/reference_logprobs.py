"""The objective of a task that compares with the untrained model's log-probabilities.

The run's own model computes them before its first update, on the run's layout, so there is no
second model. Every rank holds them as a table for each set of rows, which checkpoints save.
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from isotrain.config.convert import chosen_meaning
from isotrain.data.batches.order import RowOrder
from isotrain.data.rows import IGNORE, Ints, Row, Rows
from isotrain.objectives.scores import FromScores
from isotrain.runtime.feeds.feed import Feed
from isotrain.runtime.loader import GlobalBatch, loader_for
from isotrain.runtime.run import Run, StopSignalled
from isotrain.runtime.runs.folder import REFERENCE
from isotrain.support.digests import digest_of
from isotrain.support.files import replacing
from isotrain.support.quantities import counted


class FromScoresAndReference(FromScores):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._tables: dict[str, Tensor] = {}  # NaN stands for a score that is not known yet.
        self._baseline_rows: dict[str, Rows] = {}
        self._file_metadata: dict[str, str] = {}  # Without it, the scores go to no file.

    def load_state_dict(self, state: dict[str, Tensor], identity: dict[str, str]) -> None:
        """Also takes the scores that a run had saved when it was stopped while computing them."""
        run, saved = self.run, {}
        self._tables = state
        if not identity:
            return
        # A run that has taken no step may still change its config, which makes saved scores stale.
        self._file_metadata = {"made_from": digest_of([identity, chosen_meaning(run.config)])}
        if run.rank == 0 and (run.dir / REFERENCE).is_file():
            with safe_open(run.dir / REFERENCE, "pt") as file:
                if file.metadata() == self._file_metadata:
                    saved = {key: file.get_tensor(key) for key in file.offset_keys()}
        for key, table in run.grid.gather_objects(saved)[0].items():
            known = state.get(key, table)
            state[key] = torch.where(known.isnan(), table, known)

    def state_dict(self) -> dict[str, Tensor]:
        return self._tables

    def needs_initial_weights(self, feeds: Sequence[Feed]) -> bool:
        return any(len(indices) for feed in feeds for indices in self._unscored(feed))

    def before_training(self, feeds: Sequence[Feed]) -> None:
        run, saved_at = self.run, time.monotonic()
        minutes = run.config.checkpoint.minutes or math.inf
        batches = [(feed, indices) for feed in feeds for indices in self._unscored(feed)]
        if rows := sum(len(indices) for _, indices in batches):
            run.note_once(
                f"Computing the reference's log-probabilities for {counted(rows, 'row')}."
            )
        for number, (feed, indices) in enumerate(batches, 1):
            run.phase(f"reference batch {number} of {len(batches)}")
            batch = loader_for(run, feed.rows).load_now(indices)
            self._table(feed)[indices] = self.log_probs(batch)
            if run.task.has_baseline:
                self._table(feed, "baseline/")[indices] = self._baseline_log_probs(feed, indices)
            (stopped,) = run.grid.any(run.stop_signalled())
            if stopped or number == len(batches) or time.monotonic() - saved_at > 60 * minutes:
                self._save()
                saved_at = time.monotonic()
            if stopped:
                raise StopSignalled

    def prepare(self, feed: Feed, batch: GlobalBatch) -> GlobalBatch:
        """Gives each micro-batch its examples' reference, and the global batch's baseline."""
        baseline, table = 0.0, self._table(feed)[batch.indices]
        if self.run.task.has_baseline:
            untrained = self._table(feed, "baseline/")[batch.indices]
            baseline = (self._baseline_log_probs(feed, batch.indices) - untrained).mean().item()
        micro_batches = [
            replace(micro_batch, prepared=(table[positions].flatten().tolist(), baseline))
            for micro_batch, positions in zip(batch.micro_batches, batch.positions, strict=True)
        ]
        return replace(batch, micro_batches=micro_batches)

    def _unscored(self, feed: Feed) -> Iterator[Ints]:
        """The rows that lack their scores, batch by batch as the steps will take them."""
        lacking = self._table(feed)[:, 0].isnan().numpy()
        # A resume can start in mid-epoch, so two epochs are scanned to see every row.
        for step in feed.steps[: 2 * feed.order.steps_per_epoch]:
            _, indices = feed.order.step_rows(step)
            if len(indices := indices[lacking[indices]]):
                lacking[indices] = False
                yield indices

    def _table(self, feed: Feed, prefix: str = "") -> Tensor:
        if (key := prefix + feed.name) not in self._tables:
            shape = (len(feed.rows), self.run.task.examples_per_row)
            self._tables[key] = torch.full(shape, torch.nan, dtype=torch.float64)
        return self._tables[key]

    def _baseline_log_probs(self, feed: Feed, indices: Ints) -> Tensor:
        if feed.name not in self._baseline_rows:
            self._baseline_rows[feed.name] = _BaselineRows(self.run, feed.rows, feed.order)
        batch = loader_for(self.run, self._baseline_rows[feed.name]).load_now(indices)
        return self.log_probs(batch)

    def _save(self) -> None:
        if self._file_metadata and self.run.rank == 0:
            with replacing(self.run.dir / REFERENCE) as path:
                save_file(self._tables, path, self._file_metadata)


class _BaselineRows:
    """The task's baseline row for each row, made with the row's neighbour in the first epoch.

    The pairing is the same in every epoch, so the reference's scores stay valid.
    """

    def __init__(self, run: Run, rows: Rows, order: RowOrder) -> None:
        self._task, self._rows = run.task, rows
        self._limit = run.data.seq_len if run.data else None
        self._neighbours = np.empty(len(rows), np.int64)
        for step in range(1, order.steps_per_epoch + 1):
            _, indices = order.step_rows(step)
            self._neighbours[indices] = np.roll(indices, 1)

    def __len__(self) -> int:
        return len(self._rows)

    def row(self, index: int, epoch: int = 0) -> Row:
        neighbour = self._rows.row(int(self._neighbours[index]))
        row = self._task.baseline_row(self._rows.row(index), neighbour)
        return Row(row.input_ids[: self._limit], row.labels[: self._limit])

    def lengths(self, indices: Ints) -> Ints:
        return np.array([len(self.row(index).input_ids) for index in indices])

    def targets(self, indices: Ints) -> Ints:
        return np.array([(self.row(index).labels[1:] != IGNORE).sum() for index in indices])

    def origin(self, index: int) -> str:
        return self._rows.origin(index)
