"""The steps that need torch. Each imports it when called, which is in a process of its own."""

from pathlib import Path

from isotrain.config.schema import Config
from isotrain.runtime.job import HostNeeds, Job, Link, Outcome, RankInfo


def prepare(config: Config, folder: Path, gpu: int) -> Job:
    """`gpu` is that of this launcher's first rank. torchrun starts a launcher for each."""
    import torch

    from isotrain.preflight.prepare import prepare

    if gpu < torch.cuda.device_count():
        torch.cuda.set_device(gpu)
    return prepare(config, folder)


def run_rank(job: Job, place: RankInfo, link: Link) -> Outcome:
    from isotrain.rank import run_rank

    return run_rank(job, place, link)


def finish(job: Job) -> str | None:
    from isotrain.training.export.finish import finish

    return finish(job)


def host_needs(config: Config) -> HostNeeds:
    from isotrain.preflight.plan.planning import host_needs

    return host_needs(config)
