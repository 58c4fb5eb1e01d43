"""The comparison's tables, as plain text in cells, and their form on a terminal."""

import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from isotrain import Mark, RunRecord, format_size, format_table
from isotrain_plugins.compare.figures import curve, evaluation_keys, is_number, tokens_per_second
from isotrain_plugins.compare.settings import Difference

NOTHING = "-"
_WIDEST = 60  # of a setting's value on a terminal


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    first_number: int | None = None  # the columns from here on are set to the right


def results(runs: Sequence[RunRecord]) -> Table:
    evaluated = any(curve(run.metrics, "eval_loss") for run in runs)
    losses = {"loss": "loss", "eval_loss": "eval"} if evaluated else {"loss": "loss"}
    header = ["run", "status", "steps"]
    header += [f"{which} {name}" for name in losses.values() for which in ("final", "best")]
    scores = [key for key in evaluation_keys(runs) if "/" not in key]
    header += [f"final {key.removeprefix('eval_')}" for key in scores]
    rows = []
    for run in runs:
        row = [run.name, run.status, f"{len(run.metrics):,}"]
        for key in losses:
            last = next((line for line in reversed(run.metrics) if key in line), None)
            final = NOTHING if last is None else "nan"  # which metrics.jsonl writes as null
            best = min((value for _, value in curve(run.metrics, key)), default=None)
            row.append(f"{last[key]:.4f}" if last and is_number(last[key]) else final)
            row.append(NOTHING if best is None else f"{best:.4f}")
        row += [
            f"{points[-1][1]:.4g}" if (points := curve(run.metrics, k)) else NOTHING for k in scores
        ]
        speed, peak = tokens_per_second(run), run.summary.get("peak_memory_bytes")
        row.append(NOTHING if speed is None else f"{speed:,.0f}")
        rows.append([*row, format_size(round(peak)) if is_number(peak) else NOTHING])
    return Table([*header, "tokens/s", "peak memory"], rows, first_number=2)


def settings(runs: Sequence[RunRecord], found: Sequence[Difference]) -> Table:
    """Whichever are fewer, the runs or the settings, become the columns."""
    if len(found) < len(runs):
        header = ["run", *(f"{one.key} ({one.mark.value})" for one in found)]
        rows = [[run.name, *(text(one.values[i]) for one in found)] for i, run in enumerate(runs)]
        return Table(header, rows)
    rows = [[one.key, one.mark.value, *map(text, one.values)] for one in found]
    return Table(["setting", "changes", *(run.name for run in runs)], rows)


def remark(runs: Sequence[RunRecord], found: Sequence[Difference]) -> str | None:
    if sum(bool(run.settings) for run in runs) < 2:
        return None
    if parting := _parting(runs):
        return parting
    if not found:
        return "The settings are the same."
    if all(one.mark is not Mark.MEANING for one in found):
        return "No setting differs in meaning, so on the same data the losses should agree."
    return None


def _parting(runs: Sequence[RunRecord]) -> str | None:
    """For exact runs: the first step after which each one's weights differ from the first run's."""
    digests = [
        (run.name, own)
        for run in runs
        if (own := {line.get("step"): line["digest"] for line in run.metrics if "digest" in line})
    ]
    sentences = []
    for name, own in digests[1:]:
        first, theirs = digests[0]
        shared = [step for step in own if step in theirs]
        step = next((step for step in shared if own[step] != theirs[step]), None)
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


def for_terminal(shown: Table) -> str:
    rows = [[visible(cell) for cell in shown.header]]
    rows += [[visible(name), *map(_shortened, map(visible, rest))] for name, *rest in shown.rows]
    return "\n".join(format_table(rows, left=range(shown.first_number or len(shown.header))))


def _shortened(cell: str) -> str:
    half = _WIDEST // 2
    return cell if len(cell) <= _WIDEST else f"{cell[: half - 3]}...{cell[-half:]}"
