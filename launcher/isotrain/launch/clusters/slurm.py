"""`cluster=slurm`: its options and checks."""

# ruff: noqa: RUF009  (`launcher_option` returns a field, as `option` does.)

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isotrain.config.options import Mark, option
from isotrain.config.schema import Config
from isotrain.config.sections.cluster import SETUP_HELP, ClusterConfig, launcher_option
from isotrain.launch.host import Launcher, LaunchResult

FILES = Path("logs", "slurm")
_GPUS = re.compile(r"(?:[\w.-]+:)?([0-9]+)", re.ASCII)
_SBATCH_NAME = re.compile(r"[a-z][a-z_-]*")
_SBATCH_VALUE = re.compile(r"[^\x00-\x1f\x7f'\"\\]*")
# The sbatch options that Isotrain sets itself, each with what the user should set in its place.
_SBATCH_RESERVED = {
    **{"nodes": "cluster.hosts", "time": "cluster.minutes", "signal": "cluster.notice"},
    **{"partition": "cluster.partition", "account": "cluster.account"},
    **{"gpus-per-node": "cluster.gpus", "cpus-per-task": "cluster.cpus"},
    **{"ntasks": "cluster.devices", "ntasks-per-node": "cluster.devices", "array": "-m"},
    **{"output": "run.dir", "error": "run.dir", "open-mode": "run.dir", "job-name": "run.name"},
    **{"wrap": "a batch script of your own", "wait": "cluster.wait"},
}


@dataclass(frozen=True)
class SlurmConfig(ClusterConfig):
    name: str = option("slurm", "How hosts start.", mark=Mark.LAYOUT, per_host=True)
    partition: str | None = launcher_option(None, "The partition. Default: the cluster's.")
    account: str | None = launcher_option(None, "The account to charge.")
    minutes: int = launcher_option(
        240, "Time limit. A run that needs longer is requeued.", minimum=1
    )
    gpus: int | str | None = launcher_option(
        None, "GPUs per host, such as `8` or `h100:8`. Default: `devices`; 0 for CPUs.", minimum=0
    )
    cpus: int | None = launcher_option(None, "CPUs per host. Default: 4 per device.", minimum=1)
    notice: int | None = launcher_option(
        None,
        "Seconds before the time limit at which to save. Default: 120, and more for a large model.",
        minimum=1,
        maximum=65535,
    )
    requeues: int = launcher_option(
        20, "Times to requeue after pre-emption or the limit.", minimum=0
    )
    sbatch: dict[str, Any] = launcher_option({}, "More sbatch options, such as `mem` or `qos`.")
    setup: list[str] = launcher_option([], SETUP_HELP)
    wait: bool = launcher_option(
        True, "Follow the job to its end. False returns once it is queued."
    )
    print_script: bool = launcher_option(False, "Print the batch script, and submit nothing.")

    @property
    def on_gpus(self) -> bool:
        """Some sites give GPUs only through `gres`."""
        return self.gpus != 0 or "gpu" in str(self.sbatch.get("gres", ""))

    def check(self, config: Config) -> list[str]:
        messages = []
        if self.address is not None:
            messages.append(
                "cluster=slurm learns host 0's address from Slurm. Remove cluster.address."
            )
        if self.notice and self.notice >= self.minutes * 60:
            messages.append(
                f"cluster.notice={self.notice} seconds leaves no time to train within "
                f"cluster.minutes={self.minutes}. Raise the limit or lower the notice."
            )
        gpus = _GPUS.fullmatch(str(self.gpus or 0))
        if not gpus:
            messages.append(f"cluster.gpus={self.gpus} is not a count, or TYPE:COUNT as in h100:8.")
        elif self.gpus and int(gpus[1]) < self.devices:
            messages.append(
                f"cluster.gpus={self.gpus} is too few for cluster.devices={self.devices}. "
                "Remove cluster.gpus to get one per device."
            )
        values: dict[str, Any] = {"partition": self.partition or "", "account": self.account or ""}
        for name, value in self.sbatch.items():
            values[f"sbatch.{name}"] = value
            if not _SBATCH_NAME.fullmatch(str(name)):
                messages.append(
                    f"cluster.sbatch has {name!r}, which is not an sbatch option's name."
                )
            elif setting := _SBATCH_RESERVED.get(name.replace("_", "-")):
                messages.append(f"Isotrain sets cluster.sbatch.{name} itself. Use {setting}.")
        messages += [
            f"cluster.{key} must be one line of text with no quote or backslash, a number, or true."
            for key, value in values.items()
            if value is False
            or not isinstance(value, str | int | float)
            or not _SBATCH_VALUE.fullmatch(str(value))
        ]
        return messages

    def start(self, launcher: Launcher) -> LaunchResult:
        from isotrain.launch.clusters.slurm_job import run_on_slurm  # Importing submitit is slow.

        return run_on_slurm(self, launcher)


def result_file_of(folder: Path, job: str) -> Path:
    return folder / FILES / f"{job}_result.json"
