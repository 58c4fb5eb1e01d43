"""Cuts the model down to this rank's stage and tensor shard."""

from torch import nn

from isotrain.config.schema import Config
from isotrain.models.description import ModelDescription
from isotrain.models.holding import Holding, hold_whole
from isotrain.training.run import Run


def check_split(model: nn.Module, description: ModelDescription, config: Config) -> list[str]:
    """Why this model cannot be split as the config asks."""
    if config.parallel.tensor > 1 or config.parallel.pipeline > 1:
        return ["parallel.tensor and parallel.pipeline are not available. Set both to 1."]
    return []


def split_model(model: nn.Module, run: Run) -> list[Holding]:
    """Change the model in place, and return the parameters that this rank must load."""
    return hold_whole(model)
