"""Reads CoNLL files: a word on each line, and an empty line after each sentence."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import Any

from isotrain import UserError

Lines = list[tuple[int, str]]  # each with its number

_CONLLU_COLUMNS, _UPOS = 10, 4
_SAMPLED_SENTENCES = 200
_COMMENT = re.compile(r"#( |$)")
_QUOTED_TAG = re.compile(r'\s"[\w-]{1,99}"\s*$')
_LANGUAGE = re.compile(r"[a-z]{2,3}(-[a-z]+)*:")
_SPAN_TAG = re.compile(r"O|[BIESLU]-.+")
_WORD_HEADERS = {"word", "words", "token", "tokens", "form"}
_TAG_HEADERS = {"tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags", "pos", "upos"}


@dataclass(frozen=True)
class _Layout:
    is_numbered: bool  # whether each line starts with its word's place in the sentence
    word: int
    tag: int
    prefix: str  # what every word starts with, such as WikiANN's `en:`


def sentences(lines: Iterator[str], column: int | None) -> Iterator[tuple[int, dict[str, Any]]]:
    """A word without its tag gets None, which the shape refuses with the sentence's line."""
    blocks = _blocks(lines)
    sample = list(islice(blocks, _SAMPLED_SENTENCES))
    layout = _find_layout(sample, column)
    for block in chain(sample, blocks):
        if rows := _rows(block, layout.is_numbered):
            width = max(len(cells) for _, cells in rows)
            words = [cells[min(layout.word, len(cells) - 1)] for _, cells in rows]
            words = [word.removeprefix(layout.prefix) for word in words]
            tags = [
                cells[layout.tag] if len(cells) == width > max(1, layout.tag) else None
                for _, cells in rows
            ]
            yield rows[0][0], {"tokens": words, "tags": tags}


def _blocks(lines: Iterator[str]) -> Iterator[Lines]:
    kept = (
        (number, line.rstrip("\r\n"))
        for number, line in enumerate(lines, 1)
        if not (line.startswith("-DOCSTART-") or (number == 1 and _is_header(line)))
    )
    for is_empty, block in groupby(kept, lambda line: not line[1].strip()):
        if not is_empty:
            yield list(block)


def _is_header(line: str) -> bool:
    names = set(line.lower().replace('"', " ").split())
    return bool(names & _WORD_HEADERS and names & _TAG_HEADERS)


def _find_layout(sample: list[Lines], column: int | None) -> _Layout:
    is_numbered = _is_numbered(sample)
    rows = [cells for block in sample for _, cells in _rows(block, is_numbered)]
    width = max(map(len, rows), default=0)
    if column is None and is_numbered and width == _CONLLU_COLUMNS:
        column = _UPOS
    if column is None:
        spans = _span_columns([cells for cells in rows if len(cells) == width])
        if width == 2 and spans == [1]:
            column = 1
        elif (is_numbered and width > 3) or (spans and width not in spans):
            candidates = {*spans, width} if spans else range(3, width + 1)
            raise UserError(
                f"its tags may be in column {' or '.join(map(str, sorted(candidates)))}. Choose "
                "with task.column=NUMBER."
            )
    tag = column - 1 if column else -1
    word = int(is_numbered or tag == 0)
    words = {cells[word] for cells in rows if len(cells) > word}
    return _Layout(is_numbered, word, tag, _language_prefix(words))


def _language_prefix(words: set[str]) -> str:
    code = _LANGUAGE.match(min(words, default=""))
    return code[0] if code and len(words) > 1 and all(w.startswith(code[0]) for w in words) else ""


def _is_numbered(sample: list[Lines]) -> bool:
    """Nearly all lines are enough, so that one broken line is refused and not the rest misread."""
    rows = [_cells(line) for block in sample for _, line in block if line[0] != "#"]
    numbered = sum(len(cells) > 2 and cells[0][:1].isdigit() for cells in rows)
    return numbered > 0.9 * len(rows)


def _span_columns(rows: list[list[str]]) -> list[int]:
    """The columns, counted from 1, that hold tags such as B-PER and nothing else."""
    return [
        number
        for number, cells in enumerate(zip(*rows, strict=True), 1)
        if all(map(_SPAN_TAG.fullmatch, cells))
    ]


def _rows(block: Lines, is_numbered: bool) -> list[tuple[int, list[str]]]:
    if is_numbered:
        # Numbers such as 1-2 and 5.1 mark contractions, and words that are only implied.
        words = [(n, line) for n, line in block if not re.match(r"#|\d+[-.]\d", line)]
    else:
        words = [(n, line) for n, line in block if _is_word(line, block[-1][1])]
    return [(number, _cells(line)) for number, line in words]


def _cells(line: str) -> list[str]:
    if _QUOTED_TAG.search(line):  # Otherwise a quotation mark is a word like any other.
        return next(csv.reader([line.strip()], delimiter="\t" if "\t" in line else " "))
    return [cell.strip() for cell in line.rstrip().split("\t")] if "\t" in line else line.split()


def _is_word(line: str, last: str) -> bool:
    """`#` is a word too, if its line looks like the sentence's last."""
    is_alike = ("\t" in line) == ("\t" in last) and len(_cells(line)) == len(_cells(last))
    return not _COMMENT.match(line) or (is_alike and "=" not in line)
