"""`isotrain train -m`: a run for each set of values, in folders under `run.dir`."""

import contextlib
import functools
import hashlib
import json
import re
import shutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from isotrain.compose.compose import Draft, draft, with_defaults
from isotrain.compose.hydra.sweeper import Sweeper
from isotrain.compose.overrides import Override, parse_override
from isotrain.compose.stages import compose_stages
from isotrain.config.convert import escape
from isotrain.config.text import read_path, split_commas
from isotrain.launch.stages import Stage, run_stages
from isotrain.runtime.runs.naming import default_run_dir
from isotrain.support.errors import IsotrainError, RunFailed, RunStopped, UserError
from isotrain.support.files import replacing

RECORD = "sweep.json"
_OPTIMIZER_RESULTS = "optimization_results.yaml"
_FORMAT = 1
_FUNCTION = re.compile(r"(choice|range|interval|glob|tag|sort|shuffle|int|float)\(.*\)")
_LONGEST_NAME = 120


@dataclass
class _Job:
    values: dict[str, str]
    name: str  # of its folder
    stages: list[Stage] | None = None
    status: Literal["waiting", "finished", "refused", "failed", "stopped"] = "waiting"
    messages: tuple[str, ...] = ()
    eval_loss: float | None = None


def sweep(arguments: list[str]) -> int:
    return _Sweep([parse_override(word) for word in arguments]).run()


def folder_name(values: dict[str, str]) -> str:
    """A job's folder is named by its values, so it stays the same when the sweep's lists change."""
    name = ",".join(f"{key}={value}" for key, value in values.items()) or "job"
    safe = re.sub(r"[^a-z0-9_.,=+-]+", "_", name.lower())[:_LONGEST_NAME]
    return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _values_of(override: Override) -> list[str] | str | None:
    if override.text is None or not override.is_for_job:
        return None
    if _FUNCTION.fullmatch(override.text):
        return override.text
    values = split_commas(override.text)
    return values if len(values) > 1 else None


def _folder_of(base: Draft) -> Path:
    typed = base.layers.set_by("command line")
    if "run.dir" in typed and "hydra.sweep.dir" in typed:
        raise UserError("run.dir and hydra.sweep.dir both name the sweep's folder. Give one.")
    if "dir" not in base.sweep and "hydra.sweep.dir" in base.layers.settings:
        raise UserError(*base.messages)
    sweep_dir = None if "run.dir" in typed else base.sweep.get("dir")
    folder = sweep_dir or base.config.run.dir or default_run_dir(base.config, "-sweep")
    return read_path(str(folder))


def _train(job: _Job, stages: list[Stage], title: str) -> _Job:
    """Return the job with its outcome. Under a parallel launcher this runs in another process."""
    from isotrain.flow import launch

    print(title, file=sys.stderr)
    try:
        _, summary = run_stages(stages, launch)
        job.status, job.eval_loss = "finished", summary.get("eval_loss")
    except Exception as error:
        if isinstance(error, RunStopped):
            job.status = "stopped"
        else:
            job.status = "refused" if isinstance(error, UserError) else "failed"
        text = str(error) if isinstance(error, IsotrainError) else traceback.format_exc()
        job.messages = tuple(text.splitlines())
    return job


@contextlib.contextmanager
def _waiting_for_workers() -> Iterator[None]:
    """Turns SIGTERM into an exception, since joblib ends its workers only on an exception."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        raise RunStopped("The sweep was stopped. The same command resumes it.") from None
    except Exception as error:
        raise RunFailed(f"Hydra's launcher failed: {type(error).__name__}: {error}") from error
    finally:
        signal.signal(signal.SIGTERM, before)


class _Sweep:
    def __init__(self, overrides: list[Override]) -> None:
        last = {override.key: override for override in overrides}
        self.overrides = [o for o in overrides if last[o.key] is o or not o.is_for_job]
        self.swept = {o.key: values for o in self.overrides if (values := _values_of(o))}
        if "run.dir" in self.swept:
            raise UserError("run.dir is the parent of the jobs' folders. Give one, or quote it.")
        self.fixed = [override for override in self.overrides if override.key not in self.swept]
        base = draft([override.word for override in self.fixed])
        self.folder = _folder_of(base)
        self.names_folders = "hydra.sweep.subdir" not in base.layers.settings
        self.keeps_record = base.config.cluster.host_rank == 0  # Hosts may share the folder.
        self.sweeper = Sweeper(base.layers, with_defaults(base.layers))
        self.jobs: dict[str, _Job] = {}  # by their values
        self.shown: set[str] = set()

    def run(self) -> int:
        self.check_folder()
        fixed = {override.key for override in self.fixed}
        with tempfile.TemporaryDirectory() as scratch:
            try:
                self.sweeper.sweep(self.swept, fixed, Path(scratch), self.run_batch)
            except ValueError:  # Optuna has no best trial when every trial failed
                if not self.jobs or self.count("finished"):
                    raise
            if self.keeps_record and (results := Path(scratch, _OPTIMIZER_RESULTS)).exists():
                shutil.copyfile(results, self.folder / _OPTIMIZER_RESULTS)
        if any(job.stages for job in self.jobs.values()):
            self.write_record()
        self.show_errors()
        self.print_results()
        if self.count("failed"):
            return 1
        return UserError.exit_status if self.count("refused") else 0

    def count(self, status: str) -> int:
        return sum(job.status == status for job in self.jobs.values())

    def check_folder(self) -> None:
        try:
            files = [path for path in self.folder.iterdir() if path.is_file()]
        except FileNotFoundError:
            return
        except OSError as error:
            raise UserError(f"Cannot use run.dir={self.folder}: {error.strerror}.") from None
        names = sorted(path.name for path in files if not path.name.startswith("."))
        if names and not self.earlier_record():
            raise UserError(
                f"run.dir={self.folder} holds files that are not a sweep's, such as {names[0]}."
                " Nothing was changed. Name a new or empty folder."
            )

    def earlier_record(self) -> dict[str, Any]:
        try:
            record = json.loads((self.folder / RECORD).read_bytes())
        except (OSError, ValueError):
            return {}
        return record if isinstance(record, dict) and "isotrain_sweep" in record else {}

    def compose_job(self, values: dict[str, str]) -> tuple[str, list[Stage]]:
        words = [f"{key}={value}" for key, value in values.items() if key not in self.swept]
        for override in self.overrides:
            start = override.word.partition("=")[0]
            is_swept = override.key in self.swept
            words.append(f"{start}={values[override.key]}" if is_swept else override.word)
        words += [
            f"hydra.job.num={len(self.jobs)}",
            f"hydra.sweep.dir={escape(str(self.folder))}",
            "hydra.runtime.output_dir=${hydra.sweep.dir}/${hydra.sweep.subdir}",
        ]
        if self.names_folders:
            words.append(f"hydra.sweep.subdir={folder_name(values)}")
        result = draft(words)
        name = str(result.sweep.get("subdir"))
        stages = compose_stages(words, self.folder / name)
        if self.sweeper.optimizes and not stages[-1].config.data.eval:
            raise UserError("This sweeper minimises the evaluation loss. Set data.eval.")
        taken = any(job.name == name for job in self.jobs.values())
        parts = Path(name).parts
        if taken or not parts or parts[0] == "/" or ".." in parts:
            raise UserError(
                f"hydra.sweep.subdir={name} is not a folder of this job's own within the sweep's."
                " Put ${hydra.job.num} or the swept keys in it."
            )
        return name, stages

    def run_batch(self, batch: list[dict[str, str]]) -> list[float | None]:
        by_key = {folder_name(values): values for values in batch}
        valid = []
        for key in [key for key in by_key if key not in self.jobs]:
            job = _Job(by_key[key], key)
            try:
                job.name, job.stages = self.compose_job(job.values)
                valid.append(key)
            except IsotrainError as error:
                job.status, job.messages = "refused", tuple(str(error).splitlines())
            self.jobs[key] = job
        if self.cannot_start():
            messages = (message for job in self.jobs.values() for message in job.messages)
            raise UserError(*dict.fromkeys(messages))
        if valid and self.sweeper.is_parallel:
            self.train(valid)
        else:
            for key in valid:
                self.train([key])
        return [self.jobs[folder_name(values)].eval_loss for values in batch]

    def cannot_start(self) -> bool:
        """Whether a grid's jobs are all refused, or a search's first trials for the same reason."""
        if any(job.stages for job in self.jobs.values()):
            return False
        reasons = {job.messages for job in self.jobs.values()}
        return not self.sweeper.optimizes or (len(self.jobs) > 1 and len(reasons) == 1)

    def train(self, keys: list[str]) -> None:
        self.show_errors()
        self.write_record()
        total = "" if self.sweeper.optimizes else f" of {len(self.jobs)}"
        calls = [
            functools.partial(_train, job, job.stages, f"Job {number}{total}: {key}")
            for number, (key, job) in enumerate(self.jobs.items(), 1)
            if key in keys and job.stages
        ]
        with _waiting_for_workers() if self.sweeper.is_parallel else contextlib.nullcontext():
            done = self.sweeper.launch(calls, self.folder)
        self.jobs.update(zip(keys, done, strict=True))
        self.write_record()
        for job in done:
            if job.status == "stopped":
                raise RunStopped("\n".join(job.messages))

    def show_errors(self) -> None:
        for name, job in self.jobs.items():
            if job.messages and name not in self.shown:
                self.shown.add(name)
                print(f"Job {name} {job.status}:", *job.messages, sep="\n  ", file=sys.stderr)

    def write_record(self) -> None:
        if not self.keeps_record:
            return
        jobs = self.earlier_record().get("jobs", {}) | {
            job.name: {"values": job.values, "status": job.status, "eval_loss": job.eval_loss}
            for job in self.jobs.values()
        }
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with replacing(self.folder / RECORD) as path:
                path.write_text(json.dumps({"isotrain_sweep": _FORMAT, "jobs": jobs}, indent=2))
        except OSError as error:
            raise UserError(f"Cannot use run.dir={self.folder}: {error.strerror}.") from None

    def print_results(self) -> None:
        jobs = {job.name: job for job in self.jobs.values()}
        losses = {name: job.eval_loss for name, job in jobs.items() if job.eval_loss is not None}
        for name, job in jobs.items():
            loss = f"  eval loss {losses[name]:.4f}" if name in losses else ""
            print(f"{job.status:<9}{self.folder / name}{loss}")
        if losses:
            print(f"Best: {self.folder / min(losses, key=losses.__getitem__)}")
