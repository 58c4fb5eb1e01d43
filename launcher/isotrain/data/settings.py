"""Settles the row length and the padding, and refuses data options that the task cannot use."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from isotrain.config.schema import Config
from isotrain.config.sections.data import DataConfig
from isotrain.config.sections.task import Task
from isotrain.data.unread import ignored_columns
from isotrain.support.errors import UserError

_DEFAULT_SEQ_LEN = 1024
_LIMIT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")
_COMPUTED_POSITIONS = ("rope_parameters", "rope_theta", "relative_attention_num_buckets")


@dataclass(frozen=True)
class DataSettings:
    """All that decides a record's tokens, besides the record and the tokenizer."""

    task: Task
    seq_len: int
    text_length: int  # tokens in a stored example: seq_len, or more before span corruption
    vocab_size: int
    pack: bool
    ignored_columns: tuple[str, ...] = ()
    limit: int | None = None  # of a source's records, or of the rows that a text is cut into
    train_on_prompts: bool = False
    drop_long: bool = False
    prompt_format: Sequence[str] = ()
    input_separator: str = DataConfig.input_separator
    skips: bool = False  # whether bad records are skipped
    accept_dropped: bool = False

    def cache_key(self) -> dict[str, Any]:
        return asdict(self) | {"task": self.task.name}


def settings_for(config: Config, task: Task, model_config: Any, seq_len: int) -> DataSettings:
    data = config.data
    return DataSettings(
        task,
        seq_len,
        seq_len,
        text_config(model_config).vocab_size,
        data.pack,
        ignored_columns(data.ignore_columns),
        train_on_prompts=data.train_on_prompts,
        drop_long=data.drop_long,
        prompt_format=tuple(data.prompt_format),
        input_separator=data.input_separator,
        skips=data.on_error == "skip",
        accept_dropped=data.accept_dropped,
    )


def text_config(model_config: Any) -> Any:
    """A multimodal model keeps its language model's config one level down."""
    return getattr(model_config, "text_config", None) or model_config


def refuse_unusable_options(data: DataConfig, task: Task) -> None:
    mistakes = []
    if data.pack and not task.aligned:
        mistakes.append(
            f"data.pack=true does not work with task={task.name}, whose packed examples would "
            "attend to each other. Use data.pack=false."
        )
    elif data.pack and (task.takes_scores or task.takes_tokens or task.examples_per_row > 1):
        mistakes.append(
            f"data.pack=true does not work with task={task.name}, whose batches count records. "
            "Use data.pack=false."
        )
    is_next_token = task.aligned and not task.takes_scores and not task.shapes()
    if data.train_on_prompts and not is_next_token:
        mistakes.append(
            f"data.train_on_prompts is for next-token training, and the task is {task.name}. "
            "Remove it."
        )
    if data.stream and not is_next_token:
        mistakes.append(f"data.stream is for next-token training, and the task is {task.name}.")
    if data.drop_long and not task.aligned:
        mistakes.append(f"data.drop_long does not work with task={task.name}. Remove it.")
    if not all("{instruction}" in text for text in data.prompt_format):
        mistakes.append("data.prompt_format: each format needs {instruction}, where that goes.")
    for key in ("noise_density", "noise_span"):
        if not task.corrupts and getattr(data, key) != getattr(DataConfig(), key):
            mistakes.append(
                f"data.{key} is for span corruption or masks, and the task is {task.name}. "
                "Remove it."
            )
    if mistakes:
        raise UserError(*mistakes)


def settle_seq_len(data: DataConfig, model_config: Any, tokenizer: Any) -> tuple[int, list[str]]:
    """The row length, and a note if it is more than the model was made for."""
    config = text_config(model_config)
    limits = (getattr(config, key, None) for key in _LIMIT_KEYS)
    limit = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
    computed = any(getattr(config, key, None) for key in _COMPUTED_POSITIONS)
    # Models like RoBERTa never use their first two positions, and so have 514 for 512 tokens.
    if limit and not computed and limit > 16 and (limit - 2).bit_count() == 1:
        limit -= 2
    if data.seq_len is None:
        usual = limit or getattr(tokenizer, "model_max_length", _DEFAULT_SEQ_LEN)
        return int(min(_DEFAULT_SEQ_LEN, usual)), []
    if limit is None or data.seq_len <= limit:
        return data.seq_len, []
    if computed:
        note = f"data.seq_len={data.seq_len} is more than the {limit} positions in the config."
        return data.seq_len, [note]
    raise UserError(
        f"data.seq_len={data.seq_len} is more than the {limit} positions that this model has. "
        f"Use data.seq_len={limit} or less."
    )


def settle_pad_id(model_config: Any, tokenizer: Any, vocab_size: int) -> int:
    """Padding is recognized by position and never by id, so any id of the vocabulary will do."""
    owners = (tokenizer, text_config(model_config))
    ids = (
        getattr(owner, key, None) for key in ("pad_token_id", "eos_token_id") for owner in owners
    )
    return next((id_ for id_ in ids if isinstance(id_, int) and 0 <= id_ < vocab_size), 0)
