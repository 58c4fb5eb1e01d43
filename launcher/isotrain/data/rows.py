"""What the data layer hands to training."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from isotrain.data.images.image_file import ImageFile

IGNORE = -100
ENDLESS = 1 << 53  # the length of a stream

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Row:
    """One row of a batch.

    Where the task is `aligned`, `labels` lines up with `input_ids` and the loss shifts it, so the
    first label of each example is never a target. Otherwise it stands alone, as a translation does.
    """

    input_ids: Ints
    labels: Ints
    segments: tuple[int, ...] = ()  # lengths of its examples, if it holds more than one
    values: tuple[float, ...] = ()  # for a task's loss, such as a rating; as many in every row
    images: tuple[tuple[ImageFile, ...], ...] = ()  # each example's, if any example has one
    # In tokens. The held-out split keeps together the records that start with the same prompt.
    prompt_length: int = 0
    record: Mapping[str, Any] | None = None  # what a task's `rollout` needs of it; stored as JSON
    token_values: NDArray[Any] | None = None  # for `loss_from_tokens`; (tokens, values for each)
    origin: str = ""  # of a row that a `rollout` makes: the stored row's, for messages

    def examples(self) -> list["Row"]:
        """Split the row into examples, without the values. Unaligned labels are split evenly."""
        ends = np.cumsum(self.segments[:-1], dtype=np.int64)
        aligned = len(self.labels) == len(self.input_ids)
        labels = np.split(self.labels, ends if aligned else len(ends) + 1)
        rows = list(map(Row, np.split(self.input_ids, ends), labels))
        for number, images in enumerate(self.images):
            rows[number] = replace(rows[number], images=(images,) if images else ())
        return rows


@dataclass(frozen=True)
class Rollout:
    """What a task's `rollout` makes of a global batch."""

    rows: Sequence[Row]
    denominator: float | None = None  # in place of the task's, such as to count rows left out
    metrics: Mapping[str, Sequence[float]] = field(
        default_factory=dict
    )  # Each one's mean is logged.


class Rows(Protocol):
    """A data set in file order. It pickles as a small handle and reads rows on demand."""

    def __len__(self) -> int: ...

    def lengths(self, indices: Ints) -> Ints:
        """Tokens that the model reads in each row, from the index alone."""

    def targets(self, indices: Ints) -> Ints:
        """Tokens that the loss counts in each row, from the index alone."""

    def row(self, index: int, epoch: int = 0) -> Row: ...

    def origin(self, index: int) -> str:
        """Where a row came from, such as `chats.jsonl, line 212`."""


@dataclass(frozen=True)
class PreparedData:
    train: Rows
    eval: dict[str, Rows]  # one unnamed set has the key ""
    task: str
    seq_len: int
    longest: int  # tokens in the longest row of any set
    segmented: bool  # whether any row holds several examples
    pad_id: int
    stop_ids: tuple[int, ...]  # end-of-turn tokens that the trained model must stop at
    fingerprint: str  # of the training rows' content; the same on every host
    eval_fingerprint: str
    counts: dict[str, Any]  # for summary.json
    notes: tuple[str, ...]  # what was detected, and what the user should know
    image_tokens: int = 0  # the most in one example; 0 if none has an image
    stream: Any = None  # a `Stream`; `train` and its counts then cover only its first window
    commits: dict[str, str] = field(default_factory=dict)  # of the Hub datasets
    dropped: frozenset[int] = frozenset()  # the rows that `data.skip` takes out of their batches


def mean_metrics(rollouts: Iterable[Rollout | None]) -> dict[str, float]:
    values: dict[str, list[float]] = {}
    for rollout in filter(None, rollouts):
        for name, more in rollout.metrics.items():
            values.setdefault(name, []).extend(more)
    return {name: fmean(found) for name, found in values.items() if found}
