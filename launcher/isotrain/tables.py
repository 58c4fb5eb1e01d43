"""Plain tables, which stay whole when they are piped or pasted."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]], left: set[int]) -> list[str]:
    """Its lines. The columns in `left` are text, and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if number in left else cell.rjust(width)
            for number, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
