"""`isotrain train -m`: a run for each set of values, in folders under `run.dir`."""

import dataclasses
import hashlib
import json
import re
import shutil
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from isotrain.compose.compose import compose, draft, layer_trees
from isotrain.compose.hydra_door import Sweeper
from isotrain.compose.overrides import Override, parse_override
from isotrain.config.convert import default_run_dir
from isotrain.config.schema import Config
from isotrain.config.text import split_commas
from isotrain.errors import IsotrainError, RunStopped, UserError

RECORD = "sweep.json"
_OPTIMIZER_RESULTS = "optimization_results.yaml"
_FORMAT = 1
_FUNCTION = re.compile(r"(choice|range|interval|glob|tag|sort|shuffle|int|float)\(.*\)")
_LONGEST_NAME = 120


@dataclass
class _Job:
    values: dict[str, str]
    config: Config | None
    status: Literal["waiting", "finished", "refused", "failed", "stopped"] = "waiting"
    messages: tuple[str, ...] = ()
    eval_loss: float | None = None


class _Abort(BaseException):
    """Carries an error past Hydra, which would take it for one job's failure."""


def sweep(arguments: list[str]) -> int:
    return _Sweep([parse_override(word) for word in arguments]).run()


def folder_name(values: dict[str, str]) -> str:
    """Named by its values, a job finds its folder again when the sweep's lists change."""
    name = ",".join(f"{key}={value}" for key, value in values.items()) or "job"
    safe = re.sub(r"[^a-z0-9_.,=+-]+", "_", name.lower())[:_LONGEST_NAME]
    return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _values_of(override: Override) -> list[str] | str | None:
    if override.text is None or override.for_hydra:
        return None
    if _FUNCTION.fullmatch(override.text):
        return override.text
    values = split_commas(override.text)
    return values if len(values) > 1 else None


class _Sweep:
    def __init__(self, overrides: list[Override]) -> None:
        last = {override.key: override for override in overrides}
        self.overrides = [override for override in overrides if last[override.key] is override]
        self.swept = {o.key: values for o in self.overrides if (values := _values_of(o))}
        if "run.dir" in self.swept:
            raise UserError("run.dir is the parent of the jobs' folders. Give one, or quote it.")
        self.fixed = [override for override in self.overrides if override.key not in self.swept]
        base = draft([override.word for override in self.fixed])
        default = f"{default_run_dir(base.config)}-sweep"
        self.folder = Path(base.config.run.dir or default).expanduser()
        self.keeps_record = base.config.cluster.host_rank == 0
        self.sweeper = Sweeper(layer_trees(base.layers), base.layers.hydra)
        self.jobs: dict[str, _Job] = {}
        self.shown: set[str] = set()

    def run(self) -> int:
        self.check_folder()
        fixed = {override.key for override in self.fixed}
        with tempfile.TemporaryDirectory() as scratch:
            try:
                self.sweeper.sweep(self.swept, fixed, Path(scratch), self.foresee, self.run_job)
            except _Abort as abort:
                raise abort.args[0] from None
            except ValueError:  # Optuna has no best trial when every one failed
                if not self.jobs or self.count("finished"):
                    raise
            if self.keeps_record and (results := Path(scratch, _OPTIMIZER_RESULTS)).exists():
                shutil.copyfile(results, self.folder / _OPTIMIZER_RESULTS)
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

    def foresee(self, values: dict[str, str]) -> _Job:
        name = folder_name(values)
        if name not in self.jobs:
            try:
                self.jobs[name] = _Job(values, self.compose_job(values, name))
            except IsotrainError as error:
                self.jobs[name] = _Job(values, None, "refused", tuple(str(error).splitlines()))
        return self.jobs[name]

    def compose_job(self, values: dict[str, str], name: str) -> Config:
        words = [f"{key}={value}" for key, value in values.items() if key not in self.swept]
        for override in self.overrides:
            key = override.key
            words.append(f"{key}={values[key]}" if key in self.swept else override.word)
        config = compose(words)
        if self.sweeper.optimizes and not config.data.eval:
            raise UserError("This sweeper minimises the evaluation loss. Set data.eval.")
        run = dataclasses.replace(config.run, dir=str(self.folder / name))
        return dataclasses.replace(config, run=run)

    def run_job(self, values: dict[str, str]) -> float | None:
        job = self.foresee(values)
        if self.is_hopeless():
            messages = (message for job in self.jobs.values() for message in job.messages)
            raise _Abort(UserError(*dict.fromkeys(messages)))
        if not any(other.config for other in self.jobs.values()):
            return None
        self.show_errors()
        if job.status == "waiting" and job.config is not None:
            number = list(self.jobs.values()).index(job) + 1
            total = "" if self.sweeper.optimizes else f" of {len(self.jobs)}"
            print(f"Job {number}{total}: {folder_name(values)}", file=sys.stderr)
            self.write_record()
            self.train(job, job.config)
            self.show_errors()
        return job.eval_loss

    def is_hopeless(self) -> bool:
        """Whether all of a grid is refused, or a search's first trials are, for one reason."""
        if any(job.config for job in self.jobs.values()):
            return False
        reasons = {job.messages for job in self.jobs.values()}
        return not self.sweeper.optimizes or (len(self.jobs) > 1 and len(reasons) == 1)

    def train(self, job: _Job, config: Config) -> None:
        from isotrain.flow import attempt
        from isotrain.launch.run import launch

        try:
            _, summary = launch(config, attempt)
            job.status, job.eval_loss = "finished", summary.get("eval_loss")
        except RunStopped as error:
            job.status = "stopped"
            raise _Abort(error) from None
        except Exception as error:
            job.status = "refused" if isinstance(error, UserError) else "failed"
            text = str(error) if isinstance(error, IsotrainError) else traceback.format_exc()
            job.messages = tuple(text.splitlines())
        finally:
            self.write_record()

    def show_errors(self) -> None:
        for name, job in self.jobs.items():
            if job.messages and name not in self.shown:
                self.shown.add(name)
                print(f"Job {name} {job.status}:", *job.messages, sep="\n  ", file=sys.stderr)

    def write_record(self) -> None:
        if not self.keeps_record:
            return
        jobs = self.earlier_record().get("jobs", {}) | {
            name: {"values": job.values, "status": job.status, "eval_loss": job.eval_loss}
            for name, job in self.jobs.items()
        }
        partial = self.folder / f".{RECORD}.partial"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            partial.write_text(json.dumps({"isotrain_sweep": _FORMAT, "jobs": jobs}, indent=2))
            partial.replace(self.folder / RECORD)
        except OSError as error:
            raise _Abort(
                UserError(f"Cannot use run.dir={self.folder}: {error.strerror}.")
            ) from None

    def print_results(self) -> None:
        losses = {n: job.eval_loss for n, job in self.jobs.items() if job.eval_loss is not None}
        for name, job in self.jobs.items():
            loss = f"  eval loss {losses[name]:.4f}" if name in losses else ""
            print(f"{job.status:<9}{self.folder / name}{loss}")
        if losses:
            print(f"Best: {self.folder / min(losses, key=losses.__getitem__)}")
