"""Reads CSV and TSV. Every cell is text, so `NA`, `null` and `007` stay what they are."""

import csv
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from isotrain.data.encoding.values import messages_in
from isotrain.data.files.decoding import lines_of, open_text
from isotrain.data.files.records import MAX_RECORD, IsHeader, Records, Remark, column_key, too_large
from isotrain.support.errors import UserError

_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_ONE_COLUMN = "\x1f"  # a delimiter that text does not hold
_HEAD_LINES = 50
_WIDEST_HEADER = 100_000


@dataclass(frozen=True)
class _Layout:
    header_line: int
    header: list[str]
    delimiter: str
    spaced: bool = False  # a space follows every delimiter
    quoted: bool = True


def table_records(path: Path, encoding: str, is_header: IsHeader, remark: Remark) -> Records:
    """Yield the rows under the first line that `is_header` accepts, with any delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    head = list(islice(_lines(path, encoding), _HEAD_LINES))
    layout = _find_layout(head, is_header)
    if layout is None:
        return
    if layout.delimiter == "\t":
        layout = _settle_quoting(path, encoding, layout, remark)
    if layout.delimiter in ";|":
        remark(f"cells are separated by {_DELIMITERS[layout.delimiter]}")
    if layout.spaced:
        remark("the space after each delimiter is skipped")
    if any(line.strip() for line in head[: layout.header_line - 1]):
        remark(f"the header is line {layout.header_line}, and what is above it is skipped")
    keys = [column_key(cell) for cell in layout.header]
    for place, key in enumerate(keys):
        if key and key in keys[:place]:
            raise UserError(
                f'{path}, line {layout.header_line}: two columns are named "{key}". Rename one.'
            )
    fenced = any(line.startswith("```") for line in head[: layout.header_line - 1])
    for line, cells in _rows(path, encoding, layout):
        if fenced and cells == ["```"]:
            continue
        if len(keys) > 1 and _repeats_header(cells, keys):
            remark("a repeat of the header is skipped")
            continue
        named = zip(layout.header, [*cells, *[None] * len(keys)], strict=False)
        yield line, {column: messages_in(cell) for column, cell in named if column.strip()}


def has_header(path: Path, encoding: str, is_header: IsHeader) -> bool:
    layout = _find_layout(list(islice(_lines(path, encoding), _HEAD_LINES)), is_header)
    return layout is not None and is_header(layout.header)


def _repeats_header(cells: list[str], keys: list[str]) -> bool:
    return len(cells) == len(keys) and all(
        len(cell) < 200 and column_key(cell) == key for cell, key in zip(cells, keys, strict=True)
    )


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as text:
        for line in lines_of(text, str(path)):
            if line != "\x1a":  # DOS ends a file with Ctrl-Z
                yield line


def _find_layout(head: list[str], is_header: IsHeader) -> _Layout | None:
    """Try each of the first lines as the header, with each delimiter."""
    candidates = []
    for number, line in enumerate(head, 1):
        if not line.strip():
            continue
        for mark in _DELIMITERS:
            cells = next(csv.reader([line[:_WIDEST_HEADER]], delimiter=mark, skipinitialspace=True))
            candidates.append(_Layout(number, cells, mark))
    if not candidates:
        return None
    headers = [layout for layout in candidates if is_header(layout.header)]
    headers = [layout for layout in headers if not _is_data(layout, candidates, is_header)]
    if not headers:
        # The widest of the first lines gives the best list of columns for the refusal.
        return max(candidates[: 3 * len(_DELIMITERS)], key=_named_columns)
    first = [layout for layout in headers if layout.header_line == headers[0].header_line]
    layout = max(first, key=lambda candidate: len(candidate.header))
    if len(layout.header) == 1:
        return replace(layout, delimiter=_ONE_COLUMN)
    return replace(layout, spaced=_is_spaced(head[layout.header_line - 1 :], layout))


def _is_data(layout: _Layout, candidates: list[_Layout], is_header: IsHeader) -> bool:
    """Tell whether this line is a data row that happens to hold a word such as "text"."""
    cells = layout.header
    as_wide_above = any(
        (other.delimiter, len(other.header)) == (layout.delimiter, len(cells))
        and other.header_line < layout.header_line
        and sum(bool(cell.strip()) for cell in other.header) > max(1, len(cells) - 2)
        and not other.header[0].startswith(("#", "//"))
        for other in candidates
    )
    without_a_cell = (is_header(cells[:place] + cells[place + 1 :]) for place in range(len(cells)))
    return as_wide_above and any(without_a_cell)


def _named_columns(layout: _Layout) -> int:
    return sum(bool(cell.strip()) and len(cell) < 40 for cell in layout.header)


def _is_spaced(lines: list[str], layout: _Layout) -> bool:
    """Whether the header and the rows alike are typed as `a, b`."""
    mark = layout.delimiter
    if f"{mark} " not in lines[0] or f" {mark}" in lines[0]:
        return False
    plain = [
        line for line in lines if '"' not in line and line.count(mark) == len(layout.header) - 1
    ]
    if any(f'{mark} "' in line for line in lines[1:]):
        return not any(f'{mark}"' in line for line in lines[:2])
    return all(line.count(mark) == line.count(f"{mark} ") for line in plain)


def _settle_quoting(path: Path, encoding: str, layout: _Layout, remark: Remark) -> _Layout:
    """Spreadsheets quote the cells of a TSV; other tools write a quote as any other character."""

    def full_rows(candidate: _Layout) -> int | None:
        try:
            widths = Counter(len(row) for _, row in _rows(path, encoding, candidate))
        except UserError:
            return None
        return widths.total() if widths.keys() <= {len(layout.header)} else None

    unquoted = replace(layout, quoted=False)
    with_quotes, without = full_rows(layout), full_rows(unquoted)
    if without is None or with_quotes == without:
        return layout
    if with_quotes is not None:  # a quote would join lines that are each a whole row
        remark("each line is a whole row, so its quotes are read as text")
    return unquoted


def _rows(path: Path, encoding: str, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    width = len(layout.header)
    reader = csv.reader(
        islice(_lines(path, encoding), layout.header_line, None),
        delimiter=layout.delimiter,
        quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
        skipinitialspace=layout.spaced,
        strict=True,
    )
    line = layout.header_line + 1
    try:
        for cells in reader:
            # A cell under no name is one too many, unless it is a row number in the first column.
            names = [*layout.header, *[""] * (len(cells) - width)]
            if any(c.strip() and not n.strip() for c, n in zip(cells[1:], names[1:], strict=False)):
                raise UserError(
                    f"{path}, line {line}: this row has more cells than the header in line "
                    f"{layout.header_line} has names. Put quotes around a cell that holds "
                    f"{_DELIMITERS.get(layout.delimiter, 'the delimiter')}, or name the column."
                )
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = layout.header_line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{path}, line {line}") from None
        unclosed = "end of data" in str(error)
        cause = "a quote never closes" if unclosed else "text follows a closing quote"
        raise UserError(
            f"{path}, line {line}: {cause}. Put quotes around the whole cell, and write a quote "
            'inside it as "".'
        ) from None
