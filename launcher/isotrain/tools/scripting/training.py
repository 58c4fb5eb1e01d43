"""`isotrain.train`: turns Python objects into files of the run, and then trains as usual."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from isotrain import flow
from isotrain.compose.stages import compose_stages
from isotrain.config.text import read_path
from isotrain.config.user_files import INPUTS
from isotrain.launch import workers
from isotrain.runtime.runs import folder as run_folder
from isotrain.runtime.runs.naming import default_run_dir
from isotrain.support.errors import UserError
from isotrain.tools.scripting.inputs import Inputs
from isotrain.tools.scripting.result import RunResult


def train(
    overrides: Sequence[str] | Mapping[str, Any] = (),
    *,
    model: Any = None,
    tokenizer: Any = None,
    data: Any = None,
    eval_data: Any = None,
    plugins: Any = (),
    task: Any = None,
    rewards: Sequence[Any] = (),
) -> RunResult:
    """Do what `isotrain train` does. The same call again resumes.

    `overrides` are the command line's `key=value` words, or a mapping of keys to values, which may
    be functions and classes. The other arguments take objects too, and win over the overrides.
    Raises UserError before anything starts, RunFailed, or RunStopped for a run that can resume.
    """
    if isinstance(overrides, str):
        raise TypeError(f"train takes a list of overrides, such as {overrides.split()!r}")
    workers.warm_up()
    with tempfile.TemporaryDirectory(prefix="isotrain-") as scratch:
        inputs = Inputs(Path(scratch) / INPUTS)
        if isinstance(overrides, Mapping):
            inputs.add_values(overrides)
        inputs.add_values({"task": task} if task else {})
        inputs.add_values({"task.reward_funcs": rewards} if rewards else {})
        inputs.add_model(model, tokenizer)
        inputs.add_data(data, eval_data)
        inputs.add_plugins(plugins)
        words = [] if isinstance(overrides, Mapping) else list(overrides)
        if not inputs.folder.exists():
            return RunResult(*flow.train([*words, *inputs.overrides(inputs.folder)]))
        folder = _folder_of([*words, *inputs.overrides(inputs.folder)], inputs)
        with _moved(inputs.folder, folder):
            words += [*inputs.overrides(folder / INPUTS), f"run.dir={folder}"]
            return RunResult(*flow.train(words))


def _folder_of(words: list[str], inputs: Inputs) -> Path:
    first, *_ = compose_stages(words)
    config = first.config
    if config.cluster.name != "local" or config.cluster.address:
        raise UserError("Python objects train on this machine alone. For a cluster, give files.")
    if inputs.head and config.task.name == "auto":
        raise UserError(f"{inputs.head} writes no text. Name its task, as in task=classify.")
    folder = read_path(str(config.run.dir or default_run_dir(config)))
    if first.name:
        return folder.parent
    run_folder.check(folder)
    return folder


@contextlib.contextmanager
def _moved(staged: Path, folder: Path) -> Iterator[None]:
    """Put the inputs into the run's folder, and take the new ones out again if it is refused."""
    added = []
    with run_folder.scratch(folder / INPUTS):
        for path in staged.iterdir():
            if not (target := folder / INPUTS / path.name).exists():
                # A move between disks takes a while, and must not leave half a file under its name.
                partial = target.with_suffix(".partial")
                _remove(partial)
                added.append(Path(shutil.move(path, partial)).rename(target))
        try:
            yield
        except UserError:
            named = "".join(file.read_text() for file in folder.glob("**/config.yaml"))
            for path in added:
                if path.name not in named:
                    _remove(path)
            raise


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
