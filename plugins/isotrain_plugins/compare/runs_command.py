"""List runs, with their state, progress and last loss."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isotrain import UserError, format_table

if TYPE_CHECKING:
    from isotrain import RunRecord


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="isotrain runs",
        description="List runs, with their state, progress, last loss and cause of failure.",
        allow_abbrev=False,
    )
    parser.add_argument("folder", nargs="?", metavar="FOLDER", help="default: runs")
    parser.add_argument("--json", action="store_true", help="print them as a JSON list")
    flags = parser.parse_args(arguments)

    # Imported late, so that `--help` and shell completion do not wait for them.
    from isotrain import read_runs
    from isotrain_plugins.compare.tables import NOTHING, visible

    folder = flags.folder or "runs"
    if flags.folder and not Path(folder).expanduser().is_dir():
        raise UserError(f"{folder} is not a folder. Check the path.")
    found = read_runs([folder], may_be_none=True) if Path(folder).expanduser().is_dir() else []
    runs = [_listed(run) for run in found if run.settings]
    if flags.json:
        print(json.dumps(runs, indent=2))
        return 0
    rows = [["run", "state", "step", "loss", "cause"]]
    for run in runs:
        progress = f"{run['step']:,}" + (f"/{run['steps']:,}" if run["steps"] else "")
        loss = NOTHING if run["loss"] is None else f"{run['loss']:.4f}"
        rows.append(
            [visible(run["dir"]), run["state"], progress, loss, visible(_gist(run["cause"]))]
        )
    print("\n".join(format_table(rows, left={0, 1, 4})) if runs else f"{folder} holds no run.")
    return 0


def _listed(run: RunRecord) -> dict[str, Any]:
    from isotrain_plugins.compare.figures import is_number

    last = run.metrics[-1] if run.metrics else {}
    return {
        "dir": str(run.dir),
        "state": run.status,
        "step": len(run.metrics),
        "steps": run.steps if is_number(run.steps) else None,
        "loss": last["loss"] if is_number(last.get("loss")) else None,
        "cause": run.cause or None,
    }


def _gist(cause: str | None) -> str:
    """A traceback says what happened in its last line, and any other message in its first."""
    lines = [line for line in (cause or "").splitlines() if not line.startswith("Its log:")]
    gist = lines[-1] if "Traceback (most recent call last):" in lines else "".join(lines[:1])
    return gist if len(gist) <= 100 else f"{gist[:97]}..."
