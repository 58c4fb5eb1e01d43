"""The best and the worst completion of a reinforcement run's first and last kept step."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from isotrain import RunRecord
from isotrain_plugins.compare import tables
from isotrain_plugins.compare.figures import is_number
from isotrain_plugins.compare.markup import badges, html_table

_LONGEST = 600  # characters of a text


def samples(runs: Sequence[RunRecord]) -> list[str]:
    parts = []
    for number, run in enumerate(runs):
        if rows := list(_rows(run.dir / "rollouts")):
            table = tables.Table(["step", "reward", "prompt", "completion"], rows)
            parts.append(f"<h3>{badges([number])}</h3>{html_table(table)}")
    return ["<h2>Samples</h2>", *parts] if parts else []


def _rows(folder: Path) -> Iterator[list[str]]:
    steps = (file.stem.removeprefix("step-") for file in folder.glob("step-*.jsonl"))
    kept = sorted(int(step) for step in steps if step.isdecimal())
    for step in dict.fromkeys(kept[:1] + kept[-1:]):
        # A run that is training may prune the file meanwhile.
        with suppress(OSError, ValueError), (folder / f"step-{step}.jsonl").open("rb") as file:
            lines = [line for line in map(json.loads, file) if isinstance(line, dict)]
            scored = [line for line in lines if is_number(line.get("reward"))]
            scored.sort(key=lambda line: -line["reward"])
            for line in scored[:1] + scored[1:][-1:]:
                texts = (_text(line.get(key)) for key in ("prompt", "completion"))
                yield [f"{step:,}", f"{line['reward']:.4g}", *texts]


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        turns = ((m.get("role"), m.get("content") or m.get("tool_calls")) for m in value)
        value = "\n".join(f"{role}: {tables.text(content)}" for role, content in turns)
    text = tables.text(value)
    return (
        text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]} ... {text[-_LONGEST // 2 :]}"
    )
