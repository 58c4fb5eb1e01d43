"""Reads pairs of replies, and replies that are marked good or bad."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from isotrain import IGNORE, Encoder, Row, Shape, UserError, alpaca_row, completion_row

Record = dict[str, Any]

_INSTRUCTION_COLUMNS = ("instruction", "question", "query", "input")
_CHAT_COLUMNS = (
    "system",
    "history",
    "tools",
    "images",
    "functions",
    "documents",
    "chat_template_kwargs",
)
_ASSISTANT = ("assistant", "gpt", "function_call")
_LABEL_VALUES = dict.fromkeys(("true", "yes", "1", "1.0"), 1.0)
_LABEL_VALUES |= dict.fromkeys(("false", "no", "0", "0.0"), 0.0)


def prompt_length(example: Row) -> int:
    return int(np.argmax(example.labels != IGNORE))


def _pair(record: Record, encoder: Encoder) -> list[Row]:
    """The chosen example and the rejected one, or neither if the pair teaches nothing."""
    prompt, sides = record["prompt"], [record["chosen"], record["rejected"]]
    has_instruction = any(encoder.is_given(record[name]) for name in _INSTRUCTION_COLUMNS)
    for name in ("chosen", "rejected"):
        if record[name] is None:
            raise UserError(f'"{name}" has no value. Fill it in, or remove this record.')
    if record["conversations"] is not None:
        prompt = encoder.messages(record["conversations"], "conversations")
    sides = [[side] if isinstance(side, dict) else side for side in sides]
    if not encoder.is_given(prompt) and not all(_is_whole_chat(side, None) for side in sides):
        prompt = None
        if encoder.is_given(record["messages"]):
            prompt = encoder.messages(record["messages"], "messages")
    if all(_is_whole_chat(side, prompt) for side in sides):
        # The last message never joins the prompt, so each side keeps a reply.
        shared = _common_prefix_length(sides[0][:-1], sides[1][:-1])
        prompt, sides = sides[0][:shared], [side[shared:] for side in sides]
    others_have_prompts = encoder.any_record_has("a prompt", prompt is not None or has_instruction)
    if prompt is None and has_instruction:
        chosen, rejected = (_instructed(record, side, encoder) for side in sides)
    elif prompt is not None:
        chosen, rejected = (_reply(record, prompt, side, encoder) for side in sides)
    elif any(encoder.is_given(record[name]) for name in _CHAT_COLUMNS) or any(
        isinstance(side, list) for side in sides
    ):
        raise UserError('these replies have no prompt. Add "prompt", or give two whole chats.')
    elif all(str(side).strip() for side in sides):
        chosen, rejected = _whole_texts(sides, encoder)
        for name in ("prompt", *_INSTRUCTION_COLUMNS):
            if isinstance(record[name], str):  # The column is there, but blank.
                raise UserError(f'"{name}" has no value. Fill it in, or remove this record.')
        if others_have_prompts and prompt_length(chosen) <= 1:
            raise UserError(
                "this pair has no prompt, and others do. Add it, or remove this record."
            )
    else:
        return []
    limit = encoder.seq_len
    differ = not np.array_equal(chosen.input_ids[:limit], rejected.input_ids[:limit])
    labelled = _has_targets(chosen, encoder) and _has_targets(rejected, encoder)
    return [_with_prompt_length(chosen), rejected] if differ and labelled else []


def _with_prompt_length(example: Row) -> Row:
    """Rows that share a prompt are held out together. A lone first token is not a prompt."""
    length = prompt_length(example)
    return replace(example, prompt_length=length if length > 1 else 0)


def _pair_and_prompt(record: Record, encoder: Encoder) -> list[Row]:
    """The third example is the prompt alone, with all its tokens labelled."""
    if not (pair := _pair(record, encoder)):
        return []
    prompt = pair[0].input_ids[: max(1, prompt_length(pair[0]))]
    return [*pair, Row(prompt, prompt)]


def _whole_pair(record: Record, encoder: Encoder) -> list[Row]:
    """Each example gets one score, so it has one label.

    A pair that is too long is left out, since the preference was not about the truncated text.
    """
    pair = _pair(record, encoder)
    if any(len(example.input_ids) > encoder.seq_len for example in pair):
        return []
    return [
        replace(example, labels=np.array([1 - place]), images=())
        for place, example in enumerate(pair)
    ]


def _is_whole_chat(side: Any, prompt: Any) -> bool:
    """Whether a side holds its prompt too, as it may even beside a column of prompts."""
    if not isinstance(side, list) or len(side) < 2 or not isinstance(side[0], dict):
        return False
    if isinstance(prompt, list) and prompt:
        return bool(side[: len(prompt)] == prompt)
    return str(side[0].get("role", side[0].get("from"))).lower() not in _ASSISTANT


def _whole_texts(texts: list[Any], encoder: Encoder) -> list[Row]:
    """The prompt is the tokens that both start with, so no token is split where they diverge."""
    first, second = (encoder.text(text).input_ids for text in texts)
    shared = _common_prefix_length(first[:-1].tolist(), second[:-1].tolist())
    if shared <= 1:
        for name, value in encoder.unread.items():
            if isinstance(value, list) or len(str(value).split()) > 2:
                raise UserError(
                    f'this pair has no prompt, unless "{name}" is that. Set data.columns.prompt='
                    f"{name}, or data.ignore_columns=[{name}] to train on the replies alone."
                )
        encoder.note("some pairs have no prompt, since their sides differ from the start")
    return [
        Row(ids, np.where(np.arange(len(ids)) < shared, IGNORE, ids)) for ids in (first, second)
    ]


def _common_prefix_length(first: list[Any], second: list[Any]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _reply(record: Record, prompt: Any, reply: Any, encoder: Encoder) -> Row:
    return completion_row(record | {"prompt": prompt, "completion": reply}, encoder)


def _instructed(record: Record, reply: Any, encoder: Encoder) -> Row:
    """As supervised tuning reads an Alpaca record, with only the last reply labelled."""
    instruction, *more = (
        record[name] for name in _INSTRUCTION_COLUMNS if encoder.is_given(record[name])
    )
    if isinstance(reply, list) or encoder.is_given(record["tools"]):
        question = encoder.option("input_separator").join(map(str, [instruction, *more]))
        return _reply(record, [{"role": "user", "content": question}], reply, encoder)
    given = {"instruction": instruction, "input": "\n\n".join(map(str, more)), "output": reply}
    row = alpaca_row(record | given, encoder)
    labelled = row.labels != IGNORE
    starts = np.flatnonzero(labelled[1:] & ~labelled[:-1]) + 1
    last = starts[-1] if len(starts) and str(reply).strip() else len(labelled)
    return replace(row, labels=np.where(np.arange(len(labelled)) < last, IGNORE, row.labels))


def _has_targets(example: Row, encoder: Encoder) -> bool:
    return bool((example.labels[1 : encoder.seq_len] != IGNORE).any())


def _judged_reply(record: Record, encoder: Encoder) -> list[Row]:
    example = _reply(record, record["prompt"], record["completion"], encoder)
    return _judged(example, record, "label", encoder)


def _judged_chat(column: str, label_column: str, record: Record, encoder: Encoder) -> list[Row]:
    """The label applies to the last message."""
    messages = encoder.messages(record[column], column)
    example = _reply(record, messages[:-1], messages[-1:], encoder)
    return _judged(example, record, label_column, encoder)


def _judged(example: Row, record: Record, column: str, encoder: Encoder) -> list[Row]:
    if (value := _LABEL_VALUES.get(str(record[column]).strip().lower())) is None:
        raise UserError(f'"{column}" must be true or false, and is {record[column]!r:.40}.')
    if not _has_targets(example, encoder):
        return []
    return [replace(_with_prompt_length(example), values=(value,))]


PAIRS = Shape(
    "preference",
    ("chosen", "rejected"),
    _pair,
    ("prompt", "conversations", "messages", *_INSTRUCTION_COLUMNS, *_CHAT_COLUMNS),
)
PAIRS_AND_PROMPTS = replace(PAIRS, encode=_pair_and_prompt)
WHOLE_PAIRS = replace(PAIRS, encode=_whole_pair)
JUDGED = (
    Shape("judged reply", ("prompt", "completion", "label"), _judged_reply, _CHAT_COLUMNS),
    *(
        Shape("judged chat", (column, label), partial(_judged_chat, column, label), _CHAT_COLUMNS)
        for column in ("messages", "conversations")
        for label in ("label", "kto_tag")
    ),
)
