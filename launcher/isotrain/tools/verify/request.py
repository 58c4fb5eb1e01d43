"""What passes between the check and its workers. Unpickling it imports no torch."""

from dataclasses import dataclass

from isotrain.config.schema import Config


@dataclass(frozen=True)
class Request:
    steps: int = 4
    ranks: int = 4  # a larger cluster is shrunk
    full_size: bool = False  # keep the model, the batch and the rows' lengths
    real_precision: bool = False


@dataclass(frozen=True)
class Scaled:
    """The config that is run in place of the user's."""

    config: Config
    row_tokens: int | None  # longer rows are shortened
    hide_gpus: bool
    notes: tuple[str, ...]  # how it differs from the user's
