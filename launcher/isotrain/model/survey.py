"""Lets a task fill in the options that follow from the model's files and the training data."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from isotrain.config.schema import Config
from isotrain.config.sections.model import ModelConfig
from isotrain.data.files.inputs import as_read_by
from isotrain.data.files.records import Record
from isotrain.data.shapes import Columns
from isotrain.data.sources import find_sources
from isotrain.model.hub import model_file
from isotrain.support.errors import UserError


def surveyed(
    config: Config, commits: dict[str, str] | None = None, options: ModelConfig | None = None
) -> Config:
    """`options` are the model's, where a run has pinned them to a commit."""
    model = options or config.model
    config = config.task.completed(config, lambda name: _file_of(model, name))
    return replace(config, task=config.task.surveyed(_records(config, commits)))


def _file_of(model: ModelConfig, name: str) -> Path | None:
    try:
        return model_file(model, name) if model.name else None
    except (OSError, ValueError):  # Loading the model's config will say what is wrong.
        return None


def _records(config: Config, commits: dict[str, str] | None) -> Iterator[Record]:
    """A file is read only up to its first record of another shape, which tokenizing refuses."""
    skip = (lambda line, fault: None) if config.data.on_error == "skip" else None
    for source in find_sources(config.data, commits).train:
        columns = Columns(config.task.shapes(), source.columns)
        for file in (as_read_by(config.task, file) for file in source.inputs):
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
