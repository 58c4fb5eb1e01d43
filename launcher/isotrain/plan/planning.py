"""The whole of `isotrain plan`: the config's own layout, and the best ones that fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from isotrain.config.schema import Config
from isotrain.engine.settings import check_settings
from isotrain.errors import UserError
from isotrain.parallel.split import check_split
from isotrain.plan.choices import shown
from isotrain.plan.engines import unmodelled_settings
from isotrain.plan.fitting import Fitting, leaves_rows_open
from isotrain.plan.predict import Planner, Prediction
from isotrain.plan.ranking import Ranked, Speeds, rank_layouts
from isotrain.plan.workload import Workload
from isotrain.probes import machine
from isotrain.probes.facts import active_plugins
from isotrain.threads import one_thread


@dataclass(frozen=True)
class Plan:
    workload: Workload
    given: Prediction
    speeds: Speeds
    ranked: list[Ranked] | None  # None if no ranking was asked for
    notes: list[str]
    chosen: dict[str, Any]  # the plugins' options that were left to memory


@one_thread()
def make_plan(
    config: Config,
    device: machine.Device | None = None,
    *,
    top: int = 5,
    speeds: dict[str, float] | None = None,
    accepts: Callable[[list[str]], bool] = lambda overrides: True,
) -> Plan:
    """`accepts` may veto a layout's overrides."""
    device = device or ("cuda" if config.cluster.on_gpus else machine.device_type())
    config = _with_precision(config, device)
    if problems := check_settings(config):
        raise UserError(*problems)
    workload = Workload.of_config(config, device)
    plugins, _ = active_plugins(config, workload.facts, problems)
    problems += check_split(workload.skeleton, workload.without_weights, config)
    for messages in plugins.hook.check_model(model=workload.skeleton, config=config):
        problems += messages
    if problems:
        raise UserError(*problems)

    planner, fitting = Planner(workload), Fitting.of(config, plugins, workload)
    choice = fitting.planned_choice(planner)
    rows = fitting.planned_rows(planner, choice) if leaves_rows_open(config) else None
    given = planner.predict(fitting.layout(choice, rows))
    assumed = replace(Speeds.usual(device, config.train.precision), **speeds or {})
    ranked = rank_layouts(planner, config, assumed, top, accepts) if top else None
    return Plan(workload, given, assumed, ranked, _notes(given), shown(fitting.choices[choice]))


def _with_precision(config: Config, device: machine.Device) -> Config:
    precision = config.train.precision
    if precision == "fp16" and device == "cpu":
        raise UserError(
            "train.precision=fp16 needs a CUDA GPU. Plan for one with --device cuda, or use bf16."
        )
    if precision == "auto":
        here = device == "cpu" or device == machine.device_type()
        precision = machine.default_precision(device) if here else "bf16"
    return replace(config, train=replace(config.train, precision=precision))


def _notes(given: Prediction) -> list[str]:
    config = given.layout.config
    notes = [
        f"The plan leaves out what {name} does to the model. {error}"
        for name, error in given.left_out.items()
    ]
    if config.train.compile:
        notes.append("The trace is not compiled, so train.compile's activations will differ.")
    if keys := unmodelled_settings(config.deepspeed):
        notes.append(f"The plan does not know the effect of {', '.join(keys)}.")
    return notes
