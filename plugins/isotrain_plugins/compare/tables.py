"""The comparison's tables, as plain text in cells, and their form on a terminal."""

import json
import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from isotrain import Mark, RunRecord, format_size
from isotrain_plugins.compare.figures import curve, evaluation_keys, is_number, tokens_per_second
from isotrain_plugins.compare.settings import Difference

NOTHING = "-"
_SHORTEST_PREFIX = 12  # characters


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    first_number: int | None = None  # the columns from here on are right-aligned


def results(runs: Sequence[RunRecord], also: str | None = None) -> Table:
    """`also` is a metric that gets a column in any case."""
    evaluated = any(curve(run.metrics, "eval_loss") for run in runs)
    losses = {"loss": "loss", "eval_loss": "eval"} if evaluated else {"loss": "loss"}
    header = ["run", "status", "steps"]
    header += [f"{which} {name}" for name in losses.values() for which in ("final", "best")]
    scores = [key for key in evaluation_keys(runs) if "/" not in key]
    if also and also not in (*losses, *scores, "tokens_per_second"):
        scores.append(also)
    header += map(title_of, scores)
    rows = []
    for run in runs:
        row = [run.name, run.status, f"{len(run.metrics):,}"]
        for key in losses:
            best = min((value for _, value in curve(run.metrics, key)), default=None)
            row.append(_final_loss(run, key))
            row.append(NOTHING if best is None else f"{best:.4f}")
        for key in scores:
            points = curve(run.metrics, key)
            row.append(f"{points[-1][1]:.4g}" if points else NOTHING)
        speed, peak = tokens_per_second(run), run.summary.get("peak_memory_bytes")
        row.append(NOTHING if speed is None else f"{speed:,.0f}")
        rows.append([*row, format_size(round(peak)) if is_number(peak) else NOTHING])
    return Table([*header, "tokens/s", "peak memory"], rows, first_number=2)


def title_of(key: str | None) -> str:
    """The title of the column that has this metric's last value."""
    if key in ("loss", "eval_loss"):
        return f"final {key.removesuffix('_loss')}"
    is_score = str(key).startswith("eval_")
    return f"final {str(key).removeprefix('eval_')}" if is_score else f"last {key}"


def shared_prefix(names: list[str]) -> str:
    """The whole words that all the names begin with, if they are long enough to leave out."""
    shared = os.path.commonprefix([name[:-1] for name in names])  # noqa: RUF071 (not paths)
    start = re.sub(r"[^-_/ ]*$", "", shared)
    return start if len(names) > 1 and len(start) >= _SHORTEST_PREFIX else ""


def runs_by_value(runs: Sequence[RunRecord], difference: Difference) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for number, (run, value) in enumerate(zip(runs, difference.values, strict=True)):
        if run.settings:
            found.setdefault(text(value), []).append(number)
    return found


def _final_loss(run: RunRecord, key: str) -> str:
    for line in reversed(run.metrics):
        if key in line:  # metrics.jsonl writes NaN as null.
            return f"{line[key]:.4f}" if is_number(line[key]) else "nan"
    return NOTHING


def settings(runs: Sequence[RunRecord], found: Sequence[Difference]) -> Table:
    """Whichever are fewer, the runs or the settings, become the columns."""
    if len(found) < len(runs):
        header = ["run", *(f"{setting.key} ({setting.mark.value})" for setting in found)]
        rows = [
            [run.name, *(text(setting.values[number]) for setting in found)]
            for number, run in enumerate(runs)
        ]
        return Table(header, rows)
    rows = [[setting.key, setting.mark.value, *map(text, setting.values)] for setting in found]
    return Table(["setting", "changes", *(run.name for run in runs)], rows)


def remark(runs: Sequence[RunRecord], found: Sequence[Difference]) -> str | None:
    if len([run for run in runs if run.settings]) < 2:
        return None
    if divergence := _divergence(runs):
        return divergence
    if not found:
        return "The settings are the same."
    if all(setting.mark is not Mark.MEANING for setting in found):
        return "No setting differs in meaning, so on the same data the losses should agree."
    return None


def _divergence(runs: Sequence[RunRecord]) -> str | None:
    """For exact runs: the first step at which each run's weights differ from the first run's."""
    exact_runs = []
    for run in runs:
        digests = {line.get("step"): line["digest"] for line in run.metrics if "digest" in line}
        if digests:
            exact_runs.append((run.name, digests))
    sentences = []
    for name, digests in exact_runs[1:]:
        first, first_digests = exact_runs[0]
        shared = [step for step in digests if step in first_digests]
        step = next((step for step in shared if digests[step] != first_digests[step]), None)
        if step is None:
            sentences.append(
                f"{name} has the weights of {first} in all {len(shared):,} shared steps."
            )
        else:
            sentences.append(f"{name} parts from {first} at step {step}.")
    return "\n".join(map(visible, sentences)) or None


def text(value: Any) -> str:
    if value is None:
        return NOTHING
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def visible(cell: str, keep: str = "") -> str:
    """The text, with the control characters that a terminal or a browser would obey escaped."""
    return "".join(
        ascii(char)[1:-1] if _is_control(char) and char not in keep else char for char in cell
    )


def _is_control(char: str) -> bool:
    reorders = "\u202a" <= char <= "\u202e" or "\u2066" <= char <= "\u2069"
    return reorders or unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp")
