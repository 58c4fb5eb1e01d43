"""The comparison as one HTML page, which loads nothing and has no script."""

from collections.abc import Sequence
from html import escape
from typing import Any

from isotrain.compare import tables
from isotrain.compare.chart import chart, stroke
from isotrain.compare.runs import RunRecord, is_number
from isotrain.compare.settings import Difference
from isotrain.config.convert import flattened
from isotrain.quantities import size

_CURVES = {"loss": "Training loss", "eval_loss": "Evaluation loss", "grad_norm": "Gradient norm"}
_FOLDED = 12  # a part of a report with more figures than this is folded away
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="isotrain compare">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Isotrain runs</title>
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 76rem;
  margin: 2rem auto; padding: 0 1rem; }
h2 { margin: 2rem 0 .5rem; } h3 { margin: 1.25rem 0 .25rem; } p { margin: .25rem 0; }
.scroll { overflow-x: auto; margin-bottom: .6rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #8884; text-align: left;
  vertical-align: top; white-space: pre-wrap; overflow-wrap: break-word; max-width: 34rem; }
.number { text-align: right; white-space: nowrap; }
.cards { display: grid; gap: 0 2rem;
  grid-template-columns: repeat(auto-fill, minmax(min(30rem, 100%), 1fr)); }
.cards > * { min-width: 0; } figure { margin: 0; } .quiet { opacity: .7; }
.legend { display: flex; flex-wrap: wrap; gap: .2rem 1.5rem; overflow-wrap: anywhere; }
.key { width: 30px; height: 10px; margin-right: .4rem; stroke-width: 3; }
svg text { font-size: 12px; fill: currentColor; } .grid { stroke: #8884; }
.curve { fill: none; stroke-width: 1.8; stroke-linejoin: round; } .curve:hover { stroke-width: 4; }
.dots { stroke-width: 6; stroke-linecap: round; stroke-dasharray: none; }
</style>
<h1>Isotrain runs</h1>
"""


def page(runs: Sequence[RunRecord], found: Sequence[Difference]) -> str:
    parts = [_HEAD, _table(tables.results(runs))]
    if found:
        parts += ["<h2>Settings that differ</h2>", _table(tables.settings(runs, found))]
    if remark := tables.remark(runs, found):
        parts.append(f'<p class="quiet">{remark}</p>')
    return "\n".join([*parts, *_curves(runs), *_reports(runs), "</html>\n"])


def _safe(text: str) -> str:
    return escape(tables.visible(text, keep="\n\t"))


def _table(table: tables.Table) -> str:
    right = len(table.header) if table.first_number is None else table.first_number

    def row(cells: list[str], tag: str) -> str:
        kinds = (' class="number"' * (column >= right) for column in range(len(cells)))
        pairs = zip(kinds, map(_safe, cells), strict=True)
        return f"<tr>{''.join(f'<{tag}{kind}>{cell}</{tag}>' for kind, cell in pairs)}</tr>\n"

    body = row(table.header, "th") + "".join(row(cells, "td") for cells in table.rows)
    return f'<div class="scroll"><table>\n{body}</table></div>'


def _curves(runs: Sequence[RunRecord]) -> list[str]:
    runs = [run for run in runs if run.metrics]
    keys = {key for run in runs for line in run.metrics for key in line}
    sets = sorted(key for key in keys if key.startswith("eval_loss/"))
    titles = _CURVES | {key: f"Evaluation loss on {key.partition('/')[2]}" for key in sets}
    figures = []
    for key, title in titles.items():
        curves = [(tables.visible(run.name), run.curve(key)) for run in runs]
        if any(points for _, points in curves):
            drawing = chart(tables.visible(title), curves)
            figures.append(f"<figure><h3>{_safe(title)}</h3>{drawing}</figure>")
    if not figures:
        return []
    legend = "".join(
        f'<span><svg class="key"><path d="M0 5H30" {stroke(number)}/></svg>{_safe(run.name)}</span>'
        for number, run in enumerate(runs)
    )
    cards = ['<div class="cards">', *figures, "</div>"]
    return ["<h2>Curves</h2>", f'<div class="legend">{legend}</div>', *cards]


def _reports(runs: Sequence[RunRecord]) -> list[str]:
    cards = []
    for run in runs:
        reports = run.summary.get("plugins")
        for name, report in reports.items() if isinstance(reports, dict) else ():
            if report and isinstance(report, dict):
                title = f'{_safe(name)} <span class="quiet">in {_safe(run.name)}</span>'
                cards.append((name, f"<section><h3>{title}</h3>{_report(report)}</section>"))
    by_plugin = [card for _, card in sorted(cards, key=lambda pair: pair[0])]
    section = ["<h2>What the plugins saved</h2>", '<div class="cards">', *by_plugin, "</div>"]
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
            rest.append(_table(tables.Table(header, rows)))
        elif len(flat) > _FOLDED:
            folded = _figures(flattened(value), {})
            rest.append(f"<details><summary>{_safe(key)}</summary>{folded}</details>")
        else:
            figures |= flat
    what = baseline.pop("what", None)
    against = [f'<p class="quiet">Baseline: {_safe(str(what))}.</p>'] if what else []
    return "".join([*against, _figures(figures, baseline), *rest])


def _figures(figures: dict[str, Any], baseline: dict[str, Any]) -> str:
    rows = []
    for key in figures | baseline:
        ours, theirs = figures.get(key), baseline.get(key)
        rows.append([key.replace("_", " "), _figure(key, ours)])
        if baseline:
            change = ""
            if is_number(ours) and is_number(theirs) and theirs:
                change = f"{ours / theirs - 1:+.1%}"
            rows[-1] += [_figure(key, theirs) if key in baseline else "", change]
    header = ["", "this run", "baseline", "change"] if baseline else ["", "this run"]
    return _table(tables.Table(header, rows)) if rows else ""


def _figure(key: str, value: Any) -> str:
    if not is_number(value):
        return tables.text(value)
    if "bytes" in key.rpartition(".")[2].split("_"):
        return size(round(value))
    return f"{value:,}" if isinstance(value, int) else f"{value:,.5g}"
