"""Gives `train.micro_batch=auto` its first value, which the ranks then confirm."""

from dataclasses import replace

from isotrain.errors import UserError
from isotrain.hooks.manager import Plugins
from isotrain.job import Job
from isotrain.models.description import describe


def with_micro_batch(job: Job) -> Job:
    """The job with `agreement.micro_batch` chosen, where the config leaves it open."""
    config = job.config
    if config.train.micro_batch != "auto":
        return job
    # The planner imports the checks that call this.
    from isotrain.plan.fitting import advice_for_one_row, planned_micro_batch
    from isotrain.plan.predict import Layout, Planner, Untraceable
    from isotrain.plan.ranking import Speeds, rank_layouts
    from isotrain.plan.sizes import size
    from isotrain.plan.workload import Workload

    planner = Planner(Workload.of_job(job, describe(config.model)))
    layout = Layout(config, Plugins(config, job.agreement.plugins), rows=1)
    try:
        rows = planned_micro_batch(planner, layout)
    except Untraceable:
        rows = 1  # the ranks search upward from here
    if rows:
        return replace(job, agreement=replace(job.agreement, micro_batch=rows))
    one_row = planner.predict(layout)
    others = rank_layouts(
        planner, config, Speeds.usual(job.facts.device, config.train.precision), 1
    )
    raise UserError(
        f"train.micro_batch=auto: one row of {job.data.longest:,} tokens needs "
        f"{size(one_row.peak_bytes)}, and a device has {size(one_row.usable_bytes)} for tensors.",
        f"This layout fits: {' '.join(others[0].overrides)}" if others else advice_for_one_row(),
    )
