"""Opens a run's model for use."""

from pathlib import Path

import torch
from transformers.utils import logging

from isotrain.checkpoint.catalog import checkpoint_at
from isotrain.config.schema import Config
from isotrain.errors import UserError
from isotrain.models.assemble import trained_model
from isotrain.training.run import Run


def open_run(folder: Path, config: Config, step: int | None) -> Run:
    """The checkpoint of that step, or by default the one that `model/` was made from."""
    logging.disable_progress_bar()
    checkpoint = None if step is None else checkpoint_at(folder, step)
    try:
        return trained_model(folder, config, checkpoint=checkpoint)
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"The model of {folder} does not fit on one GPU, which is all that this command uses. "
            'Set CUDA_VISIBLE_DEVICES="" to run it on the CPU, or give '
            f"{folder / 'model'} to an inference server."
        ) from error
