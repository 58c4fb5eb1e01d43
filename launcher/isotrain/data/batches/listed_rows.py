"""Rows that are held in memory."""

from dataclasses import dataclass

import numpy as np

from isotrain.config.sections.task import Task
from isotrain.data.rows import IGNORE, Ints, Row


@dataclass(frozen=True)
class ListedRows:
    rows: tuple[Row, ...]
    origins: tuple[str, ...]
    task: Task

    def __len__(self) -> int:
        return len(self.rows)

    def lengths(self, indices: Ints) -> Ints:
        return np.array([len(self.rows[index].input_ids) for index in indices], np.int64)

    def targets(self, indices: Ints) -> Ints:
        targets = (self.task.targets(self.rows[index].labels) for index in indices)
        return np.array([(labels != IGNORE).sum() for labels in targets], np.int64)

    def row(self, index: int, epoch: int = 0) -> Row:
        return self.rows[index]

    def origin(self, index: int) -> str:
        return self.origins[index]
