"""Rows as text, with the trained tokens in ⟦brackets⟧."""

import re
from collections.abc import Sequence
from itertools import chain, groupby
from typing import Any

from isotrain.config.sections.task import Task
from isotrain.data.rows import IGNORE, PreparedData, Row
from isotrain.support.quantities import counted

# Printed as they are, these would be commands to the terminal.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_REPEATED = re.compile(r"(<[^<>]+>|\[\w+\])\1{2,}")  # such as an image's tokens


def describe_row(row: Row, tokenizer: Any, task: Task) -> str:
    if task.has_rollout and row.record:  # The model samples what follows the prompt.
        prompt = row.input_ids[: (row.labels != IGNORE).argmax()]
        return _decoded(prompt.tolist(), tokenizer) + "⟦...⟧"
    targets = task.describe_labels(row)
    text = "\n--- next example in this row ---\n".join(
        _describe_example(example, targets[number] if targets else None, tokenizer, task)
        for number, example in enumerate(row.examples())
    )
    if targets or not row.values:
        return text
    return f"{text}\nvalues: {', '.join(f'{value:g}' for value in row.values)}"


def _describe_example(example: Row, target: str | None, tokenizer: Any, task: Task) -> str:
    ids, labels = example.input_ids.tolist(), example.labels
    if task.aligned:
        text = _marked(ids, [False, *(labels[1:] != IGNORE)], tokenizer)
        names = "".join(f"\nimage: {image.name}" for image in chain(*example.images))
        if not names:
            return text
        return _REPEATED.sub(_abbreviated, text) + _printable(names)
    if target is None:
        are_tokens = task.generates or task.corrupts
        target = _decoded(labels[labels != IGNORE].tolist(), tokenizer if are_tokens else None)
    text = f"input:  {_decoded(ids, tokenizer)}"
    return f"{text}\ntarget: ⟦{_printable(target)}⟧" if target else text


def describe_counts(data: PreparedData) -> list[str]:
    sets = {"train": data.counts["train"]}
    sets |= {f"eval {name}".strip(): counts for name, counts in data.counts["eval"].items()}
    return [
        f"Task: {data.task}. Longest row: {data.longest:,} tokens, at data.seq_len={data.seq_len}.",
        *(
            f"{name}: {counted(counts['rows'], 'row')}, {counted(counts['tokens'], 'token')}, "
            f"{counts['labelled_tokens']:,} labelled."
            for name, counts in sets.items()
        ),
    ]


def _marked(ids: list[int], trained: Sequence[bool], tokenizer: Any) -> str:
    # Each run is decoded with all the tokens before it, which can change its text.
    shown, before, end = "", "", 0
    for is_trained, run in groupby(trained):
        start, end = end, end + len(list(run))
        upto = _decoded(ids[:end], tokenizer)
        text = (
            upto[len(before) :] if upto.startswith(before) else _decoded(ids[start:end], tokenizer)
        )
        shown += f"⟦{text}⟧" if is_trained else text
        before = upto
    return shown


def _decoded(ids: list[int], tokenizer: Any) -> str:
    if tokenizer is None or max(ids, default=0) >= len(tokenizer):
        return " ".join(map(str, ids))
    text = tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
    return _printable(text)


def _abbreviated(run: re.Match[str]) -> str:
    return f"{run[1]}*{len(run[0]) // len(run[1])}"


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
