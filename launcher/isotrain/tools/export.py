"""Writes a stored run's model or adapter to a new folder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from isotrain.compose.overrides import texts_of
from isotrain.compose.stored import relocated
from isotrain.config.schema import Config
from isotrain.runtime.plugin_manager import check_adapter
from isotrain.runtime.run import to_stderr
from isotrain.support.errors import UserError
from isotrain.training.checkpoint.catalog import Checkpoint, checkpoint_at, result_checkpoint
from isotrain.training.stored_model import saved_config


def what_to_export(
    folder: Path, overrides: Sequence[str], step: int | None, adapter: bool, precision: Any
) -> tuple[Config, Checkpoint]:
    config = relocated(folder, saved_config(folder, texts_of(overrides)), overrides)
    config = replace(config, run=replace(config.run, export="adapter" if adapter else "model"))
    if adapter and (problems := check_adapter(config)):
        raise UserError(*problems)
    if precision:
        config = replace(config, train=replace(config.train, precision=precision))
    chosen = result_checkpoint(folder, to_stderr) if step is None else checkpoint_at(folder, step)
    return config, chosen
