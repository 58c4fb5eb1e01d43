"""Repeats a step of a stored run in a scratch folder, as a resume on one device."""

import json
import math
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from isotrain.config.plugins import plugin_of
from isotrain.config.schema import Config
from isotrain.config.user_files import INPUTS
from isotrain.data import cache
from isotrain.launch import worker_calls
from isotrain.launch.attempts import run_host
from isotrain.launch.failures import Failure
from isotrain.launch.host import Host, Launcher
from isotrain.launch.progress import Display
from isotrain.launch.signals import StopSignals
from isotrain.runtime.job import Job, Link, Outcome, RankInfo
from isotrain.runtime.plugin_manager import plugins_with
from isotrain.runtime.runs.folder import CONFIG, FORMER_CONFIG
from isotrain.runtime.runs.metrics_log import METRICS, read_metrics
from isotrain.support.errors import RunStopped, UserError
from isotrain.tools.verify.comparison import FP32, ROUNDED
from isotrain.training.checkpoint import catalog
from isotrain.training.checkpoint.catalog import Checkpoint
from isotrain.training.checkpoint.input_digests import stored_digests

RESULT = "replay.json"


def replay(folder: Path, config: Config, step: int) -> dict[str, Any]:
    logged = {line["step"]: line for line in read_metrics(folder)}
    # The step after the log's last may be the one on which the run failed.
    if not 1 <= step <= len(logged) + 1:
        raise UserError(f"{folder} has logged {len(logged):,} steps, so it has no step {step}.")
    start = _checkpoint_before(folder, config, step)
    rates = {number: line["lr"] for number, line in logged.items() if number <= step}
    with tempfile.TemporaryDirectory(prefix="isotrain-replay-") as name:
        scratch = _copy_of(folder, start, Path(name))
        attempt = partial(_attempt, partial(_replay_rank, step, rates), step)
        try:
            with StopSignals() as signals, cache.in_use():
                run_host(Launcher(config, scratch, attempt, signals, Display()), restarts=0)
        except Failure as failure:
            if failure.error == "RunStopped":
                raise RunStopped("The replay was stopped.") from None
            failure.message = _about_the_run(failure.message, scratch, folder)
            raise failure.exception() from None
        result = json.loads((scratch / RESULT).read_bytes())
    compared = ("loss", "grad_norm", "digest")
    line = {key: value for key, value in logged.get(step, {}).items() if key in compared}
    return {
        "step": step,
        "from_step": start.step if start else 0,
        "matches": _matches(result["replayed"], line, config) if line else None,
        "logged": line,
        **result,
    }


def _checkpoint_before(folder: Path, config: Config, step: int) -> Checkpoint | None:
    for path in catalog.checkpoint_paths(folder):
        if (saved := catalog.step_of(path)) < step:
            found = catalog.checkpoint_at(folder, saved)
            if saved >= (config.run.branch_step or 0):
                return found
    if parent := config.run.branch_from:
        raise UserError(
            f"{folder} is a branch of {parent} after step {config.run.branch_step}, and has no "
            f"checkpoint of its own before step {step}. Replay a later step, or the parent."
        )
    return None


def _copy_of(folder: Path, start: Checkpoint | None, scratch: Path) -> Path:
    """What a resume reads. Only what it would never write to is linked."""
    for name in (CONFIG, FORMER_CONFIG, METRICS):
        if (folder / name).is_file():
            shutil.copyfile(folder / name, scratch / name)
    if (folder / "description").is_dir():
        shutil.copytree(folder / "description", scratch / "description")
    if (folder / INPUTS).is_dir():
        (scratch / INPUTS).symlink_to((folder / INPUTS).resolve())
    (scratch / "summary.json").write_text(json.dumps({"identity": stored_digests(folder)}))
    (scratch / catalog.CHECKPOINTS).mkdir()
    if start:
        (scratch / catalog.CHECKPOINTS / start.path.name).symlink_to(start.path.resolve())
    return scratch


def _attempt(run_rank: Any, step: int, host: Host) -> None:
    job = host.check(worker_calls.prepare)
    assert job
    if step > job.agreement.steps:
        raise UserError(f"The run has {job.agreement.steps:,} steps, so it has no step {step}.")
    # Only a third party's plugin could let an evaluation change the training.
    active = (plugin_of(job.config.plugins[name]) for name in job.agreement.plugins)
    sets = {} if all(plugin.source.built_in for plugin in active) else job.data.eval
    host.launch_ranks(run_rank, replace(job, data=replace(job.data, eval=sets)))


def _replay_rank(
    step: int, rates: dict[int, float], job: Job, info: RankInfo, link: Link
) -> Outcome:
    from isotrain.rank import run_rank
    from isotrain.tools.replay.loop import ReplayLoop

    return run_rank(job, info, link, partial(ReplayLoop, last=step, rates=rates, result=RESULT))


def _about_the_run(message: str, scratch: Path, folder: Path) -> str:
    """Advice on resuming or on the log would be about the scratch folder, which is deleted."""
    cause = message.partition("\nUndo that")[0].partition("Its log:")[0]
    cause = cause.replace("holds a run with another meaning", "cannot be repeated")
    return cause.replace(str(scratch), str(folder))


def _matches(replayed: dict[str, Any], logged: dict[str, Any], config: Config) -> bool:
    if "digest" in logged:
        return bool(replayed["digest"] == logged["digest"])
    rounds = config.train.precision != "fp32" or plugins_with("ROUNDS", config)
    limits = ROUNDED if rounds or config.optimizer.rounding else FP32

    def agree(key: str, **tolerance: float) -> bool:
        pair = replayed[key], logged[key]  # The log has null for what is not finite.
        return pair[0] is pair[1] if None in pair else math.isclose(*pair, **tolerance)

    loss_agrees = agree("loss", abs_tol=limits.loss, rel_tol=limits.loss / 10)
    return loss_agrees and agree("grad_norm", rel_tol=limits.norm)
