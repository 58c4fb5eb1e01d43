"""Repeat one step of a run, and rank its rows by their gradient."""

import json
import re
import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from isotrain.cli.flags import command_parser, parse_flags
from isotrain.compose.stored import config_for_replay, run_folder
from isotrain.config.schema import Config
from isotrain.runtime.runs import trust
from isotrain.support.errors import UserError

_EXAMPLES = """examples:
  isotrain replay runs/chat --step 812
  isotrain replay runs/chat --step 812 --json
"""
_EXCERPT = 400  # characters


def main(arguments: list[str]) -> int:
    parser = command_parser(
        "replay",
        usage="RUN --step N [--rows N] [--json] [key=value ...]",
        description="Repeat one step of a run on one device, and rank its rows by their gradient. "
        "Exits 1 if the step does not match the log.",
        examples=_EXAMPLES,
    )
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument("--step", type=int, required=True, metavar="N", help="the step to repeat")
    parser.add_argument("--rows", type=int, default=5, metavar="N", help="to show (default: 5)")
    parser.add_argument("--json", action="store_true", help="print all the rows as JSON")
    parser.add_argument("--trust", action="store_true", help=trust.FLAG_HELP)
    flags, overrides = parse_flags(parser, arguments)
    if flags.rows < 0:
        raise UserError(f"--rows {flags.rows} must be 0 or more.")
    folder = run_folder(flags.run)
    trust.check(folder / "config.yaml", flags.trust)
    config = config_for_replay(folder, overrides)

    from isotrain.tools.replay.scratch_run import replay

    result = replay(folder, config, flags.step)
    print(json.dumps(result) if flags.json else "\n".join(_report(result, flags.rows)))
    if not flags.json and result["rows"]:
        print(f"\nTo go on without the first:\n  {_branch_command(folder, config, result)}")
    return int(result["matches"] is False)


def _report(result: dict[str, Any], count: int) -> Iterator[str]:
    verdicts = {True: "matches the log", False: "does not match the log", None: "is not in the log"}
    start = f"step {result['from_step']}" if result["from_step"] else "the start"
    yield f"Step {result['step']}, repeated from {start}, {verdicts[result['matches']]}."
    for key, value in result["replayed"].items():
        logged = f" (logged: {_figure(result['logged'][key])})" if key in result["logged"] else ""
        yield f"  {key} {_figure(value)}{logged}"
    for row in result["rows"][:count]:
        figures = f"grad_norm {_figure(row['grad_norm'])}  loss {_figure(row['loss'])}"
        yield f"\n{figures}  {row['origin']}"
        text = row["text"][:_EXCERPT] + ("..." if len(row["text"]) > _EXCERPT else "")
        yield textwrap.indent(text, "  ")


def _figure(value: float | str | None) -> str:
    if value is None:
        return "not finite"
    return value if isinstance(value, str) else f"{value:.6g}"


def _branch_command(folder: Path, config: Config, result: dict[str, Any]) -> str:
    """A packed row holds several records, and the command skips them all."""
    places = re.findall(r"(?:^|; )(.+?), \w+ (\d+)(?=; |$)", result["rows"][0]["origin"])
    skipped = [*config.data.skip, *(f"{file}:{line}" for file, line in places)]
    words = [f"recipe={folder / 'config.yaml'}"]
    if result["from_step"]:
        words = [f"run.branch_from={folder}", f"run.branch_step={result['from_step']}"]
    words.append(f"data.skip={json.dumps(skipped, ensure_ascii=False, separators=(',', ':'))}")
    return shlex.join(["isotrain", "train", *words])
