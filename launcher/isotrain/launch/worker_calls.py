"""The launcher's steps that need torch. Each runs in a child process, and imports torch there."""

from pathlib import Path

from isotrain.config.schema import Config
from isotrain.runtime.job import HostNeeds, Job, Link, Outcome, RankInfo


def prepare(config: Config, folder: Path, gpu: int) -> Job:
    """`gpu` is the device of this launcher's first rank. torchrun starts a launcher per GPU."""
    import torch

    from isotrain.preflight.prepare import prepare

    if gpu < torch.cuda.device_count():
        torch.cuda.set_device(gpu)
    return prepare(config, folder)


def check_ahead(config: Config) -> None:
    from isotrain.preflight.prepare import check_ahead

    check_ahead(config)


def on_fewer_hosts(config: Config, hosts: int) -> Config:
    from isotrain.preflight.plan.fewer_hosts import on_fewer_hosts

    return on_fewer_hosts(config, hosts)


def run_rank(job: Job, info: RankInfo, link: Link) -> Outcome:
    from isotrain.rank import run_rank

    return run_rank(job, info, link)


def finish(job: Job) -> str | None:
    from isotrain.training.export.finish import finish

    return finish(job)


def host_needs(config: Config) -> HostNeeds:
    from isotrain.preflight.plan.planning import host_needs

    return host_needs(config)
