"""Opens a run's model for use."""

from pathlib import Path

from transformers.utils import logging

from isotrain.checkpoint.catalog import checkpoint_at
from isotrain.config.schema import Config
from isotrain.models.assemble import trained_model
from isotrain.training.run import Run


def open_run(folder: Path, config: Config, step: int | None) -> Run:
    """The checkpoint of that step, or by default the one that `model/` was made from."""
    logging.disable_progress_bar()
    checkpoint = None if step is None else checkpoint_at(folder, step)
    return trained_model(folder, config, checkpoint=checkpoint)
