"""Plain tables, which are never wrapped or cut, so they can be piped or pasted."""

import sys
from collections.abc import Container, Sequence


def format_table(rows: Sequence[Sequence[str]], left: Container[int]) -> list[str]:
    """Return the table's lines. The columns in `left` hold text, and the others hold numbers."""
    # Imported here, so that reporting a mistake in a config does not wait for rich.
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(justify="left" if n in left else "right") for n in range(len(rows[0])))
    grid = Table.grid(*columns, padding=(0, 2))
    for row in rows:
        grid.add_row(*map(Text, row))  # rich would read a plain string as markup
    # rich cuts cells to fit its console, so this console has no width limit.
    lines = Console(width=sys.maxsize, force_terminal=False).render_lines(grid, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]
