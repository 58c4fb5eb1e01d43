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
    holders: dict[tuple[str, str], list[int]] = {}
    for number, run in enumerate(runs):
        own = run.summary.get("plugins")
        for name, report in own.items() if isinstance(own, dict) else ():
            if isinstance(report, dict) and (card := _report(report)):
                holders.setdefault((name, card), []).append(number)
    cards = [
        f"<section><h3>{safe(name)} {badges(numbers)}</h3>{card}</section>"
        for (name, card), numbers in sorted(holders.items(), key=lambda pair: pair[0][0])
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
        if isinstance(value, list) and value and all(isinstance(one, dict) for one in value):
            header = list(dict.fromkeys(column for one in value for column in one))
            rows = [[_figure(column, one.get(column)) for column in header] for one in value]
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
        ours, theirs = figures.get(key), baseline.get(key)
        if ours in _EMPTY and theirs in _EMPTY:
            continue
        rows.append([key.replace("_", " "), _figure(key, ours)])
        if baseline:
            change = ""
            if is_number(ours) and is_number(theirs) and theirs:
                change = f"{ours / theirs - 1:+.1%}"
            rows[-1] += [_figure(key, theirs) if key in baseline else "", change]
    header = ["", "this run", "baseline", "change"] if baseline else ["", "this run"]
    return html_table(tables.Table(header, rows)) if rows else ""


def _figure(key: str, value: Any) -> str:
    if not is_number(value):
        return tables.text(value)
    if "bytes" in key.rpartition(".")[2].split("_"):
        return format_size(round(value))
    return f"{value:,}" if isinstance(value, int) else f"{value:,.5g}"
