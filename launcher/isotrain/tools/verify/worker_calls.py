"""The steps that need torch. They import it lazily, so that only a worker process loads it."""

from pathlib import Path

from isotrain.config.schema import Config
from isotrain.runtime.job import Job
from isotrain.tools.verify.comparison import Comparison
from isotrain.tools.verify.request import Request, Scaled


def scale(config: Config, request: Request, scratch: Path) -> Scaled:
    from isotrain.tools.verify.scale import scale

    return scale(config, request, scratch)


def prepare_sample(config: Config, folder: Path, row_tokens: int | None) -> Job:
    from isotrain.tools.verify.sample import prepare_sample

    return prepare_sample(config, folder, row_tokens)


def compare_with_plain_loop(job: Job, cache: Path) -> Comparison:
    from isotrain.tools.verify.oracle import compare_with_plain_loop

    return compare_with_plain_loop(job, cache)
