"""Reads prompts. A stored row has a prompt's tokens, and the record for the rewards."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from isotrain import IGNORE, Encoder, Row, Shape, UserError, completion_row

Record = dict[str, Any]

_QUESTION_COLUMNS = ("question", "problem", "instruction")
_CONTEXT = ("system", "history", "tools", "functions", "documents", "chat_template_kwargs")
# Other tasks refuse these columns. Here they only go to the rewards.
_FOR_REWARDS = ("answer", "label", "weight", "chosen", "rejected")
_REPLY = "a"  # With some reply after it, the prompt is encoded as it is in supervised training.


def prompt_shapes(max_completion_length: int, has_tools: bool) -> list[Shape]:
    return [
        Shape(
            column,
            (column,),
            partial(_prompt_row, column, max_completion_length, has_tools),
            (*_CONTEXT, *_FOR_REWARDS, *(["input"] if column == "instruction" else [])),
        )
        for column in ("prompt", "messages", *_QUESTION_COLUMNS)
    ]


def prompt_ids(record: Record, encoder: Encoder) -> list[int]:
    given = {key: record.get(key) for key in ("prompt", *_CONTEXT)}
    row = completion_row(given | {"completion": _REPLY}, encoder)
    labelled = row.labels != IGNORE
    return list(row.input_ids[: np.argmax(labelled) if labelled.any() else None].tolist())


def _prompt_row(
    column: str, max_completion_length: int, has_tools: bool, given: Record, encoder: Encoder
) -> list[Row]:
    record = encoder.record | {k: v for k, v in given.items() if k != column and v is not None}
    prompt = given[column]
    if not encoder.is_given(prompt):
        raise UserError(f'"{column}" has no value. Fill it in, or remove this record.')
    if column == "messages":
        prompt = encoder.messages(prompt, column)
    elif encoder.is_given(given.get("input")):
        prompt = f"{prompt}{encoder.option('input_separator')}{given['input']}"
    if isinstance(prompt, list):
        last = prompt[-1]
        if isinstance(last, dict) and last.get("role") == "assistant":
            if column != "messages":
                raise UserError('"prompt" ends with a reply. End it with the turn to be answered.')
            prompt, record = prompt[:-1], {"answer": last.get("content")} | record
    elif has_tools or (column in _QUESTION_COLUMNS and encoder.has_chat_template):
        prompt = [{"role": "user", "content": encoder.prefixed(str(prompt))}]
    record["prompt"] = prompt
    ids = prompt_ids(record, encoder)
    if len(ids) + max_completion_length > encoder.seq_len:
        if encoder.option("drop_long"):
            return []
        raise UserError(
            f"its prompt and task.max_completion_length={max_completion_length} need more than "
            f"data.seq_len={encoder.seq_len} tokens. Raise data.seq_len, lower the other, or set "
            "data.drop_long=true."
        )
    # The last token stands for the completion, so that the row counts as one with a target.
    row = Row(np.array([*ids, ids[-1]]), np.array([IGNORE] * len(ids) + ids[-1:]))
    return [replace(row, prompt_length=len(ids), record=record)]
