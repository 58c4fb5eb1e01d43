"""Show how runs differ in settings and results."""

import argparse
import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from isotrain import UserError

_EXAMPLES = """examples:
  isotrain compare runs/first runs/second
  isotrain compare runs/rates --sort eval_loss --html rates.html
"""


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="isotrain compare",
        description="Show the settings in which runs differ, and their results.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run, a sweep, or their parent")
    parser.add_argument(
        "--html", metavar="FILE", help="also write a page with the curves and the plugins' reports"
    )
    parser.add_argument("--json", action="store_true", help="print a JSON list, not tables")
    parser.add_argument("--sort", metavar="METRIC", help="by its last value, the best first")
    parser.add_argument("--reverse", action="store_true", help="with --sort: the other way round")
    flags = parser.parse_intermixed_args(arguments)
    if flags.reverse and not flags.sort:
        raise UserError("--reverse has no effect without --sort METRIC. Remove it.")

    # Imported late, so that `--help` and shell completion do not wait for them.
    from isotrain import read_runs
    from isotrain_plugins.compare.page import page
    from isotrain_plugins.compare.ranking import as_json, sorted_by
    from isotrain_plugins.compare.settings import differences
    from isotrain_plugins.compare.terminal import for_terminal

    runs = read_runs(flags.runs)
    if flags.sort:
        runs = sorted_by(runs, flags.sort, flags.reverse)
    found = differences(runs)
    if flags.html is not None:
        # As in a shell, `~name` stays if there is no such user. `Path.expanduser` would raise.
        path = Path(os.path.expanduser(flags.html))  # noqa: PTH111
        _write_page(path, page(runs, found))
    if flags.json:
        print(json.dumps(as_json(runs, found), indent=2))
    else:
        print(for_terminal(runs, found, shutil.get_terminal_size((200, 24)).columns, flags.sort))
    if flags.html is not None:
        print(f"The page is in {flags.html}", file=sys.stderr)
    return 0


def _write_page(path: Path, html: str) -> None:
    """Write a temporary file and rename it, so that a failure leaves an earlier page intact."""
    if path.is_dir() or (path.exists() and path.suffix.lower() not in (".html", ".htm")):
        raise UserError(f"--html {path} exists and is not a page. Name a file such as runs.html.")
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(html, encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise UserError(f"Could not write {path}: {error.strerror}. Name another file.") from None
