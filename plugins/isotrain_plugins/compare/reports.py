"""The plugins' reports, as cards on the page."""

from collections.abc import Sequence
from typing import Any

from isotrain import RunRecord, flattened, format_size
from isotrain_plugins.compare import tables
from isotrain_plugins.compare.figures import is_number
from isotrain_plugins.compare.markup import badges, html_table, safe

_EMPTY: tuple[Any, ...] = (None, "", [])
_FOLDED = 12  # a part of a report with more figures than this is folded away


def reports(runs: Sequence[RunRecord]) -> list[str]:
    """Runs whose reports are the same share a card."""
    runs_by_card: dict[tuple[str, str], list[int]] = {}
    for number, run in enumerate(runs):
        by_plugin = run.summary.get("plugins")
        if not isinstance(by_plugin, dict):
            continue
        for name, report in by_plugin.items():
            if isinstance(report, dict) and (card := _report(report)):
                runs_by_card.setdefault((name, card), []).append(number)
    cards = [
        f"<section><h3>{safe(name)} {badges(numbers)}</h3>{card}</section>"
        for (name, card), numbers in sorted(runs_by_card.items(), key=lambda pair: pair[0][0])
    ]
    section = ["<h2>What the plugins saved</h2>", '<div class="cards">', *cards, "</div>"]
    return section if cards else []


def _report(report: dict[str, Any]) -> str:
    """A plugin's figures beside those of its `baseline`. Lists of records are tables."""
    given = report.get("baseline")
    baseline = flattened(given) if isinstance(given, dict) else {}
    figures: dict[str, Any] = {}
    rest = []
    for key, value in report.items():
        if key == "baseline" and baseline:
            continue
        flat = flattened({key: value})
        if isinstance(value, list) and value and all(isinstance(row, dict) for row in value):
            header = list(dict.fromkeys(column for row in value for column in row))
            rows = [[_figure(column, row.get(column)) for column in header] for row in value]
            rest.append(html_table(tables.Table(header, rows)))
        elif len(flat) > _FOLDED:
            folded = _figures(flattened(value), {})
            rest.append(f"<details><summary>{safe(key)}</summary>{folded}</details>")
        else:
            figures |= flat
    what = baseline.pop("what", None)
    against = [f'<p class="quiet">Baseline: {safe(str(what))}.</p>'] if what else []
    return "".join([*against, _figures(figures, baseline), *rest])


def _figures(figures: dict[str, Any], baseline: dict[str, Any]) -> str:
    rows = []
    for key in figures | baseline:
        value, base_value = figures.get(key), baseline.get(key)
        if value in _EMPTY and base_value in _EMPTY:
            continue
        rows.append([key.replace("_", " "), _figure(key, value)])
        if baseline:
            change = ""
            if is_number(value) and is_number(base_value) and base_value:
                change = f"{value / base_value - 1:+.1%}"
            rows[-1] += [_figure(key, base_value) if key in baseline else "", change]
    header = ["", "this run", "baseline", "change"] if baseline else ["", "this run"]
    return html_table(tables.Table(header, rows)) if rows else ""


def _figure(key: str, value: Any) -> str:
    if not is_number(value):
        return tables.text(value)
    if "bytes" in key.rpartition(".")[2].split("_"):
        return format_size(round(value))
    return f"{value:,}" if isinstance(value, int) else f"{value:,.5g}"
