"""The `data` section."""

from dataclasses import dataclass
from typing import Any, Literal

from isotrain.config.options import Mark, option


@dataclass(frozen=True)
class DataConfig:
    train: str | list[str | dict[str, Any]] | None = option(
        None, "File, glob, folder or Hub dataset, or a list of them.", part_of="training data"
    )
    eval: float | str | list[str | dict[str, Any]] | dict[str, Any] | None = option(
        None,
        "As `data.train`; or named sets; or a fraction of the training rows.",
        part_of="evaluation data",
    )
    seq_len: int | None = option(
        None, "Most tokens in a row. Default: 1024, or the model's limit if less.", minimum=2
    )
    limit: int | None = option(
        None, "Read only the first N records of each source in `data.train`.", minimum=1
    )
    skip: list[str] = option(
        [], "Records that add nothing to the loss, each as `FILE:LINE`. No other row moves."
    )
    drop_long: bool = option(False, "Leave out a record longer than `seq_len`, and do not cut it.")
    train_on_prompts: bool = option(
        False, "Train on all of a chat or a pair, not just the replies."
    )
    pack: bool = option(False, "Pack several examples into each row.")
    shuffle: bool = option(True, "Shuffle the rows anew each epoch.")
    stream: bool = option(False, "Prepare `data.train` piece by piece, while the run trains.")
    workers: int | None = option(
        None,
        "Processes that prepare shards, and a GPU's threads for images. Default: one per core.",
        mark=Mark.NEITHER,
        minimum=1,
    )
    outage_minutes: float = option(
        15.0, "How long a stream waits for a store that is down.", mark=Mark.NEITHER, minimum=0
    )
    on_error: Literal["stop", "skip"] = option(
        "stop", "What a bad record does. `skip` counts and lists them.", mark=Mark.NEITHER
    )
    columns: dict[str, str] = option({}, "Our column names, mapped to those in your files.")
    ignore_columns: list[str] = option(
        [],
        "Columns to pass over although they change what a record means, such as `images`.",
        mark=Mark.NEITHER,
    )
    accept_dropped: bool = option(
        False,
        "Train on a chat although its template drops a message, its tools or its documents.",
        mark=Mark.NEITHER,
    )
    format: Literal["auto", "text", "json", "csv", "tsv", "parquet"] = option(
        "auto",
        "How to read the files. `auto` goes by their names; `json` covers JSON Lines.",
        part_of="training data",
    )
    encoding: str | None = option(
        None,
        "The files' encoding, such as `shift_jis`. Default: detected.",
        part_of="training data",
    )
    prefix: str = option("", "Text put before each prompt, source or instruction.")
    prompt_format: list[str] = option(
        [],
        "An Alpaca record's whole prompt, with `{instruction}`, `{input}` and `{system}`. The "
        "first that the record fills is used, and no chat template.",
    )
    input_separator: str = option(
        "\n\n", "What stands between an Alpaca record's instruction and input in a user's turn."
    )
    parse_special_tokens: bool = option(
        False, "Read a special token that is typed in the data as that token, and not as text."
    )
    noise_density: float = option(
        0.15, "Span corruption: the share of tokens that is masked.", above=0, below=1
    )
    noise_span: float = option(3.0, "Span corruption: the mean length of a masked span.", minimum=1)
