"""Plans a config: its own layout, the best ones that fit, and what to ask of a scheduler."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from isotrain.config.schema import Config
from isotrain.distributed.deepspeed.settings import check_settings
from isotrain.model.attention.dispatch import without_flash
from isotrain.preflight import host
from isotrain.preflight.facts import active_plugins
from isotrain.preflight.host import GIB
from isotrain.preflight.plan.fitting import Fitting, leaves_rows_open, settings_of
from isotrain.preflight.plan.predict import Planner, Prediction
from isotrain.preflight.plan.ranking import Ranked, Speeds, rank_layouts
from isotrain.preflight.plan.workload import Workload
from isotrain.runtime.job import HostNeeds
from isotrain.support.errors import UserError
from isotrain.support.threads import one_thread

# The ZeRO settings whose effect engines.py and zero3.py know.
_MODELLED = {
    *("stage", "offload_optimizer", "offload_param", "overlap_comm", "sub_group_size"),
    *("reduce_bucket_size", "allgather_bucket_size", "prefetch_bucket_size"),
    *("max_live_parameters", "max_reuse_distance", "param_persistence_threshold"),
}
# The GPU memory of a scheduler's nodes is unknown, but the host memory needed hardly depends on it.
_ASSUMED_GIB = 80.0
_PROCESS_BYTES = {"cuda": 8 * GIB, "cpu": 2 * GIB}  # the libraries, and a weight that is being read
_MARGIN = 1.25


@dataclass(frozen=True)
class Plan:
    workload: Workload
    given: Prediction
    speeds: Speeds
    ranked: list[Ranked] | None  # None if no ranking was asked for
    notes: list[str]
    chosen: dict[str, Any]  # the values found for the plugins' `auto` options


@one_thread()
def make_plan(
    config: Config,
    device: host.Device | None = None,
    *,
    top: int = 5,
    image_tokens: int = 0,
    speeds: dict[str, float] | None = None,
    accepts: Callable[[list[str]], bool] = lambda overrides: True,
) -> Plan:
    """`accepts` may veto a layout's overrides."""
    device = device or ("cuda" if config.cluster.on_gpus else host.device_type())
    config = host.with_precision(host.with_micro_batch(config, device), device)
    if config.train.precision == "fp16" and device == "cpu":
        raise UserError(
            "train.precision=fp16 needs a CUDA GPU. Plan for one with --device cuda, or use bf16."
        )
    if problems := check_settings(config):
        raise UserError(*problems)
    workload = Workload.of_config(config, device, image_tokens)
    plugins, _ = active_plugins(config, workload.facts, [])  # `of_config` raised any refusals.
    planner = Planner(workload)
    fitting = Fitting(planner, config, plugins)
    choice = fitting.planned_choice()
    rows = fitting.planned_rows(choice) if leaves_rows_open(config) else None
    given = planner.predict(fitting.layout(choice, rows))
    assumed = replace(Speeds.usual(device, config.train.precision), **speeds or {})
    ranked = rank_layouts(planner, config, assumed, top, accepts) if top else None
    notes = _notes(workload, given)
    return Plan(workload, given, assumed, ranked, notes, settings_of(fitting.choices[choice]))


def host_needs(config: Config) -> HostNeeds:
    cluster = replace(config.cluster, memory_gb=config.cluster.memory_gb or _ASSUMED_GIB)
    # The default attention needs at least as much memory as flash attention.
    config = without_flash(replace(config, cluster=cluster))
    device: host.Device = "cuda" if cluster.on_gpus else "cpu"
    stages = make_plan(config, device, top=0).given.stages
    saved = max(stage.checkpoint_bytes for stage in stages)
    held = max(stage.cost.host + (stage.peak.total if device == "cpu" else 0) for stage in stages)
    ranks = cluster.devices * (_PROCESS_BYTES[device] + held + saved)
    return HostNeeds(int(_MARGIN * ranks), cluster.devices * saved)


def _notes(workload: Workload, given: Prediction) -> list[str]:
    config = given.layout.config
    notes = [
        f"The plan leaves out what {name} does to the model. {error}"
        for name, error in given.left_out.items()
    ]
    if workload.description.vision and not workload.image_tokens:
        notes.append("The rows are text alone. For images, add --image-tokens.")
    if config.train.compile:
        notes.append("The trace is not compiled, so train.compile's activations will differ.")
    zero = config.deepspeed.get("zero_optimization") or {}
    if unknown := [key for key in zero if key.removeprefix("stage3_") not in _MODELLED]:
        keys = ", ".join(f"deepspeed.zero_optimization.{key}" for key in unknown)
        notes.append(f"The plan does not know the effect of {keys}.")
    return notes
