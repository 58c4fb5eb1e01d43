"""Training from Python."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from isotrain.compose.compose import compose


class RunResult(NamedTuple):
    dir: Path
    summary: dict[str, Any]


def train(overrides: Sequence[str] = ()) -> RunResult:
    """Do what `isotrain train` does with these `key=value` words.

    Raises UserError before anything starts, RunFailed, or RunStopped for a run that can resume.
    """
    if isinstance(overrides, str):
        raise TypeError(f"train takes a list of overrides, such as {overrides.split()!r}")
    config = compose(list(overrides))

    from isotrain.launch.run import launch  # after compose, so that a typo is answered at once

    return RunResult(*launch(config))
