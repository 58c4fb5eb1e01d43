"""Gives what is left to memory its first values, which the ranks then confirm."""

from dataclasses import replace
from typing import Any

from isotrain.context.manager import Plugins
from isotrain.errors import UserError
from isotrain.job import Job
from isotrain.models.description import ModelDescription
from isotrain.plan.choices import memory_choices
from isotrain.plan.fitting import Fitting, advice_for_one_row, leaves_rows_open
from isotrain.plan.predict import Planner, Untraceable
from isotrain.plan.ranking import Speeds, rank_layouts
from isotrain.plan.workload import Workload
from isotrain.quantities import size


def fitted(job: Job, description: ModelDescription, skeleton: Any, plugins: Plugins) -> Job:
    """The job with `agreement.micro_batch` and `.choice`, where the config leaves them open."""
    config, rows = job.config, job.agreement.micro_batch
    offered = any(memory_choices(config, plugins, skeleton))
    if not (offered or leaves_rows_open(config)):
        return job
    planner = Planner(Workload.of_job(job, description))
    fitting = Fitting.of(config, plugins, planner.workload)
    try:
        choice = fitting.planned_choice(planner)
        rows = fitting.planned_rows(planner, choice) if leaves_rows_open(config) else rows
    except Untraceable:  # the ranks search from the safest
        choice, rows = len(fitting.choices) - 1, 1 if leaves_rows_open(config) else rows
    if rows:
        settled = replace(job.agreement, micro_batch=rows, choice=choice if offered else None)
        return replace(job, agreement=settled)
    one_row = planner.predict(fitting.layout(choice))
    others = rank_layouts(
        planner, config, Speeds.usual(job.facts.device, config.train.precision), 1
    )
    raise UserError(
        f"train.micro_batch=auto: one row of {job.data.longest:,} tokens needs "
        f"{size(one_row.peak_bytes)}, and a device has {size(one_row.usable_bytes)} for tensors.",
        f"This layout fits: {' '.join(others[0].overrides)}" if others else advice_for_one_row(),
    )
