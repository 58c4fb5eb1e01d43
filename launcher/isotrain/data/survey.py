"""Lets a task fill in the options that follow from the training data, such as its labels."""

from collections.abc import Iterator
from dataclasses import replace

from isotrain.config.schema import Config
from isotrain.data.files.records import Record
from isotrain.data.shapes import Columns
from isotrain.data.sources import find_sources
from isotrain.support.errors import UserError


def surveyed(config: Config, commits: dict[str, str] | None = None) -> Config:
    return replace(config, task=config.task.surveyed(_records(config, commits)))


def _records(config: Config, commits: dict[str, str] | None) -> Iterator[Record]:
    """A file is read only up to its first record of another shape, which tokenizing refuses."""
    skip = (lambda line, fault: None) if config.data.on_error == "skip" else None
    for source in find_sources(config.data, commits).train:
        columns = Columns(config.task.shapes(), source.columns)
        for file in source.inputs:
            if not hasattr(file, "records"):
                continue
            shape = None
            for _, record in file.records(columns.is_header, lambda remark: None, skip):
                try:
                    shape = shape or columns.detect(record)
                    yield columns.select(shape, record)
                except UserError:
                    if not skip:
                        break
