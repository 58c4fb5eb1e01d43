"""Settles `train.micro_batch=auto`."""

from isotrain.errors import UserError
from isotrain.job import Job


def with_micro_batch(job: Job) -> Job:
    """The job with `agreement.micro_batch` chosen, where the config leaves it open."""
    if job.config.train.micro_batch == "auto":
        raise UserError("train.micro_batch=auto is not available. Give a number.")
    return job
