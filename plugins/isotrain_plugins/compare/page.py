"""The comparison as one HTML page, which loads nothing and has no script."""

from collections.abc import Sequence

from isotrain import RunRecord
from isotrain_plugins.compare import tables
from isotrain_plugins.compare.chart import chart, rate_chart, stroke
from isotrain_plugins.compare.figures import (
    branch_step,
    curve,
    evaluation_keys,
    from_step,
    parent_of,
)
from isotrain_plugins.compare.markup import badges, safe
from isotrain_plugins.compare.reports import reports
from isotrain_plugins.compare.rollouts import samples
from isotrain_plugins.compare.settings import Difference

_CURVES = {
    "reward": "Reward",
    "loss": "Training loss",
    "eval_loss": "Evaluation loss",
    "completion_length": "Completion length",
    "entropy": "Entropy",
    "kl": "KL divergence",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
}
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
.remark { white-space: pre-line; }
.cards > * { min-width: 0; } figure { margin: 0; } .quiet { opacity: .7; }
.legend { columns: 22rem; overflow-wrap: anywhere; }
.legend > span { display: block; break-inside: avoid; margin-bottom: .2rem; }
.run { display: inline-block; min-width: 1.3em; padding: 0 .1em; border: 2px solid;
  border-radius: 1em; font: 600 12px/1.4 system-ui, sans-serif; text-align: center; }
.results td:first-child { min-width: 16rem; overflow-wrap: anywhere; }
.settings { width: 100%; } .settings td { max-width: none; overflow-wrap: anywhere; }
.settings td:first-child { width: 22rem; } .value { display: inline-block; margin-right: 1.5rem; }
.key { width: 30px; height: 10px; margin-right: .4rem; stroke-width: 3; }
svg text { font-size: 12px; fill: currentColor; } .grid { stroke: #8884; }
.curve { fill: none; stroke-width: 1.8; stroke-linejoin: round; } .curve:hover { stroke-width: 4; }
.dots { stroke-width: 6; stroke-linecap: round; stroke-dasharray: none; }
@media (max-width: 50rem) {
  .results, .results tbody, .settings, .settings tbody { display: block; }
  .results tr, .settings tr { display: flex; flex-wrap: wrap; border-bottom: 1px solid #8884;
    padding: .4rem 0; }
  .results tr:first-child { display: none; }
  .results td, .settings td { border: 0; padding: 0 .9rem 0 0; }
  .results td:first-child, .settings td:first-child { width: 100%; font-weight: 600; }
  td[data-title]::before { content: attr(data-title) " "; opacity: .7; }
}
@media (max-width: 32rem) { svg text { font-size: 16px; } }
</style>
<h1>Isotrain runs</h1>
"""


def page(runs: Sequence[RunRecord], found: Sequence[Difference]) -> str:
    """Each run has a number, which stands for its name after the legend."""
    start = tables.shared_prefix([run.name for run in runs])
    parts = [_HEAD]
    if start:
        parts.append(f'<p class="quiet">Every name starts with {safe(start)}</p>')
    parts += [*_curves(runs, start), "<h2>Results</h2>", _results(runs, start)]
    if found:
        parts += ["<h2>Settings that differ</h2>", _settings(runs, found)]
    if remark := tables.remark(runs, found):
        parts.append(f'<p class="quiet remark">{safe(remark)}</p>')
    return "\n".join([*parts, *samples(runs), *reports(runs), "</html>\n"])


def _results(runs: Sequence[RunRecord], start: str) -> str:
    """On a narrow screen each row becomes a block, whose cells show their own titles."""
    shown = tables.results(runs)
    titles = list(map(safe, shown.header))
    rows = [
        f"<tr><th>{titles[0]}</th>" + "".join(f'<th class="number">{t}</th>' for t in titles[1:])
    ]
    for number, (name, *cells) in enumerate(shown.rows):
        row = f"<tr><td>{badges([number])} {safe(name.removeprefix(start))}</td>"
        for title, cell in zip(titles[1:], cells, strict=True):
            row += f'<td class="number" data-title="{title}">{safe(cell)}</td>'
        rows.append(row)
    return f'<div class="scroll"><table class="results">{"</tr>".join(rows)}</tr></table></div>'


def _settings(runs: Sequence[RunRecord], found: Sequence[Difference]) -> str:
    """A line for each value with the runs that have it, so the table never grows wider."""
    rows = []
    for difference in found:
        runs_by_value = tables.runs_by_value(runs, difference)
        *rare, (usual, usual_runs) = sorted(runs_by_value.items(), key=lambda pair: len(pair[1]))
        lines = [f"{safe(value)} {badges(numbers)}" for value, numbers in rare]
        if len(usual_runs) <= max([2, *(len(numbers) for _, numbers in rare)]):
            lines.append(f"{safe(usual)} {badges(usual_runs)}")
        elif usual != tables.NOTHING:
            lines.append(f'<span class="quiet">{safe(usual)} in the rest</span>')
        values = "".join(f'<span class="value">{line}</span>' for line in lines)
        name = f'{safe(difference.key)} <span class="quiet">({difference.mark.value})</span>'
        rows.append(f"<tr><td>{name}</td><td>{values}</td></tr>\n")
    return f'<table class="settings">{"".join(rows)}</table>'


def _curves(runs: Sequence[RunRecord], start: str) -> list[str]:
    titles = dict(_CURVES)
    keys = {key for run in runs for line in run.metrics[-1:] for key in line}
    titles |= {key: f"Reward: {key[7:]}" for key in sorted(keys) if key.startswith("reward/")}
    starts = [branch_step(run, runs) for run in runs]
    for key in evaluation_keys(runs):
        titles[key] = f"Evaluation {key.removeprefix('eval_').replace('/', ' on ', 1)}"
    figures = []
    for key, title in titles.items():
        curves = [
            (tables.visible(run.name), from_step(curve(run.metrics, key), first))
            for run, first in zip(runs, starts, strict=True)
        ]
        if any(points for _, points in curves):
            draw = rate_chart if key == "lr" else chart
            drawing = draw(tables.visible(title), curves)
            figures.append(f"<figure><h3>{safe(title)}</h3>{drawing}</figure>")
    if not figures:
        return []
    legend = "".join(
        f'<span><svg class="key"><path d="M0 5H30" {stroke(number)}/></svg>{badges([number])} '
        f"{safe(run.name.removeprefix(start))}{_fork(run, runs)}</span>"
        for number, run in enumerate(runs)
        if run.metrics
    )
    cards = ['<div class="cards">', *figures, "</div>"]
    return ["<h2>Curves</h2>", f'<div class="legend">{legend}</div>', *cards]


def _fork(run: RunRecord, runs: Sequence[RunRecord]) -> str:
    if (parent := parent_of(run, runs)) is None:
        return ""
    return f' <span class="quiet">from</span> {badges([parent])} at step {branch_step(run, runs):,}'
