"""Reads CoNLL files: a word on each line, and an empty line after each sentence."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

_CONLLU_COLUMNS, _UPOS = 10, 4
_COMMENT = re.compile(r"#( |$)")


def sentences(lines: Iterator[str], column: int | None) -> Iterator[tuple[int, dict[str, Any]]]:
    """A word without its tag gets None, which the shape refuses with the sentence's line."""
    for is_empty, group in groupby(enumerate(lines, 1), lambda line: not line[1].strip()):
        if is_empty:
            continue
        numbered = [(number, line.rstrip("\r\n")) for number, line in group]
        numbered = [(n, line) for n, line in numbered if _is_word(line, numbered[-1][1])]
        rows = [_cells(line) for _, line in numbered]
        width = max(map(len, rows), default=0)
        if width == _CONLLU_COLUMNS and rows and rows[0][0][:1].isdigit():
            # The other numbers, such as 1-2 and 5.1, mark contractions and words that are implied.
            rows = [row for row in rows if row[0].isdigit()]
            word, tag = 1, (column or _UPOS) - 1
        else:
            word, tag = 0, (column or max(2, width)) - 1
        if rows:
            tags = [row[tag] if len(row) == width > tag else None for row in rows]
            words = [row[min(word, len(row) - 1)] for row in rows]
            yield numbered[0][0], {"tokens": words, "tags": tags}


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.rstrip().split("\t")] if "\t" in line else line.split()


def _is_word(line: str, last: str) -> bool:
    """`#` is a word too, if its line looks like the sentence's last."""
    if line.startswith("-DOCSTART-"):
        return False
    is_alike = ("\t" in line) == ("\t" in last) and len(_cells(line)) == len(_cells(last))
    return not _COMMENT.match(line) or (is_alike and "=" not in line)
