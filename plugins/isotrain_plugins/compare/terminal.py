"""The comparison on a terminal, in tables that fit its width."""

import textwrap
from collections.abc import Sequence

from isotrain import RunRecord, format_table
from isotrain_plugins.compare import tables
from isotrain_plugins.compare.settings import Difference
from isotrain_plugins.compare.tables import Table, visible

_WIDEST = 60  # of a setting's value
_NARROWEST_NAME = 24
_FIRST_TO_GO = ("peak memory", "best loss", "tokens/s", "best eval")


def for_terminal(
    runs: Sequence[RunRecord], found: Sequence[Difference], width: int, kept: str | None
) -> str:
    """Where the tables would be too wide, the runs get numbers. The column `kept` always stays."""
    results = tables.results(runs, kept)
    pieces = [_lines(tables.settings(runs, found))] if found else []
    pieces.append(_lines(results))
    if any(len(line) > width for lines in pieces for line in lines):
        start = tables.shared_prefix([run.name for run in runs])
        pieces = [_by_value(runs, found, width)] if found else []
        pieces += [[f"Every name starts with {visible(start)}"]] if start else []
        pieces.append(_narrowed(results, start, width, kept))
    if remark := tables.remark(runs, found):
        pieces.append([part for line in remark.splitlines() for part in textwrap.wrap(line, width)])
    return "\n\n".join(map("\n".join, pieces))


def _lines(shown: Table) -> list[str]:
    rows = [[visible(cell) for cell in shown.header]]
    for name, *rest in shown.rows:
        rows.append([visible(name), *(_shortened(visible(cell), _WIDEST) for cell in rest)])
    return format_table(rows, left=range(shown.first_number or len(shown.header)))


def _by_value(runs: Sequence[RunRecord], found: Sequence[Difference], width: int) -> list[str]:
    lines = []
    for difference in found:
        parts = [
            f"{_shortened(visible(value), _WIDEST)} in {', '.join(str(n + 1) for n in numbers)}"
            for value, numbers in tables.runs_by_value(runs, difference).items()
        ]
        text = f"{visible(difference.key)} ({difference.mark.value}): {'; '.join(parts)}"
        lines += textwrap.wrap(text, width, subsequent_indent="    ", break_on_hyphens=False)
    return lines


def _narrowed(results: Table, start: str, width: int, kept: str | None) -> list[str]:
    """Leave out the columns that matter least, and then cut the names to the room that is left."""
    names = [visible(row[0].removeprefix(start)) for row in results.rows]
    columns = {title: [row[n] for row in results.rows] for n, title in enumerate(results.header)}
    columns["run"] = ["" for _ in names]
    spare = [title for title in (*_FIRST_TO_GO, *results.header[:3:-1]) if title in columns]
    spare = [title for title in dict.fromkeys(spare) if title != tables.title_of(kept)]

    def lines() -> list[str]:
        rows = [[str(n), *row] for n, row in enumerate(zip(*columns.values(), strict=True), 1)]
        return _lines(Table(["", *columns], [list(row) for row in rows], first_number=3))

    def room() -> int:
        return width - max(map(len, lines())) + len("run")

    while spare and room() < min(_NARROWEST_NAME, max(map(len, names))):
        del columns[spare.pop(0)]
    widest = max(room(), 8)
    columns["run"] = [_shortened(name, widest) for name in names]
    return lines()


def _shortened(cell: str, widest: int) -> str:
    half = widest // 2
    return cell if len(cell) <= widest else f"{cell[: widest - half - 3]}...{cell[-half:]}"
