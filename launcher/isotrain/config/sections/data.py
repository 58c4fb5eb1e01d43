"""The `data` section."""

from dataclasses import dataclass
from typing import Any, Literal

from isotrain.config.options import option


@dataclass(frozen=True)
class DataConfig:
    train: str | list[str | dict[str, Any]] | None = option(
        None, "File, glob, folder or Hub dataset, or a list of them."
    )
    eval: float | str | list[str | dict[str, Any]] | dict[str, Any] | None = option(
        None, "As `data.train`; or named sets; or a fraction of the training rows."
    )
    task: Literal["auto", "causal", "seq2seq", "span_corruption"] = option("auto", "What to learn.")
    seq_len: int | None = option(
        None, "Most tokens in a row. Default: 1024, or the model's limit if less.", minimum=2
    )
    pack: bool = option(False, "Pack several examples into each row.")
    shuffle: bool = option(True, "Shuffle the rows anew each epoch.")
    columns: dict[str, str] = option({}, "Our column names, mapped to those in your files.")
