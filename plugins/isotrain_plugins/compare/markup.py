"""The pieces of HTML that the page's parts share."""

from collections.abc import Iterable
from html import escape

from isotrain_plugins.compare import tables
from isotrain_plugins.compare.chart import colour


def safe(text: str) -> str:
    return escape(tables.visible(text, keep="\n\t"))


def badges(numbers: Iterable[int]) -> str:
    return " ".join(
        f'<span class="run" style="border-color:{colour(n)}">{n + 1}</span>' for n in numbers
    )


def html_table(table: tables.Table) -> str:
    first_number = len(table.header) if table.first_number is None else table.first_number

    def row(cells: list[str], tag: str) -> str:
        html = ""
        for column, cell in enumerate(cells):
            attributes = ' class="number"' if column >= first_number else ""
            html += f"<{tag}{attributes}>{safe(cell)}</{tag}>"
        return f"<tr>{html}</tr>\n"

    body = row(table.header, "th") + "".join(row(cells, "td") for cells in table.rows)
    return f'<div class="scroll"><table>\n{body}</table></div>'
