"""The scores that `eval.metrics` can name, and the checks of the keys that name a metric."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from isotrain.config.plugins import plugin_of
from isotrain.config.registry import Registry
from isotrain.config.schema import Config
from isotrain.config.suggest import one_of
from isotrain.config.user_files import file_and_name
from isotrain.support.errors import UserError

METRICS = Registry("metric", files=True)
SCORING_KEYS = ("eval.max_tokens", "eval.scored", "eval.generation_batch")


@dataclass(frozen=True)
class Metric:
    """An entry point in the group `isotrain.metric`. Loading a metric should import no torch."""

    score: Callable[[list[str], list[str]], float]  # takes all generated texts and all references
    goal: Literal["min", "max"] | None = "max"


def metrics_of(config: Config) -> dict[str, Metric]:
    """By the names that they are logged under. A file's bare function has no known goal."""
    found: dict[str, Metric] = {}
    for name in config.eval.metrics:
        if name not in METRICS:
            raise UserError(f"eval.metrics: {name} is unknown. Use {one_of(METRICS)}.")
        metric = METRICS[name]
        if named := file_and_name(name):
            name = named[1] or named[0].stem
            metric = Metric(metric, None) if callable(metric) else metric
        if not isinstance(metric, Metric):
            raise UserError(f"eval.metrics: {name} must be an isotrain.Metric.")
        if found.setdefault(name, metric) != metric or name in ("loss", "tokens"):
            raise UserError(f"eval.metrics: eval_{name} is taken. Rename your metric.")
    return found


def check_metrics(config: Config) -> Iterator[str]:
    if not config.eval.metrics:
        return
    try:
        metrics_of(config)
    except UserError as error:
        yield from error.messages
    if not config.data.eval:
        yield "eval.metrics needs evaluation data. Set data.eval."
    if config.data.train_on_prompts:
        yield "eval.metrics finds no prompts under data.train_on_prompts. Remove one."
    if split := config.parallel.obstacle_to_decoding:
        yield (
            f"eval.metrics cannot decode token by token under {split}. Remove one of them, or "
            "give eval.metrics to `isotrain eval` afterwards."
        )


def check_judge(config: Config, section: str, metric: str, goal: str) -> list[str]:
    """Refuse a plugin's `metric` and `goal` if the evaluations do not measure or match them."""
    sets = config.data.eval
    if not sets or not (config.eval.every or config.eval.per_epoch):
        return [f"{section} judges by the evaluations. Set data.eval and eval.every."]
    name = metric.removeprefix("eval_").partition("/")[0]
    stem = "loss" if name.startswith("los") else name
    set_names = sets if isinstance(sets, dict) else ()
    known = [f"eval_{stem}", *(f"eval_{stem}/{set_name}" for set_name in set_names)]
    is_core_metric = metric.startswith("eval_") and (stem == "loss" or name in metrics_of(config))
    if is_core_metric and metric not in known:
        return [f"{section}.metric={metric} is not measured. Use {' or '.join(known)}."]
    if (wanted := goal_of(config, metric)) and goal not in ("auto", wanted):
        return [f"{section} would prefer the worst {metric}. Set {section}.goal={wanted}."]
    enabled = (plugin_of(options) for options in config.plugins.values() if options.enabled)
    if name in METRICS and not is_core_metric and all(plugin.source.built_in for plugin in enabled):
        fix = f"Use eval_{name}, with eval.metrics=[{name}]."
        return [f"{section}.metric={metric} is not measured. {fix}"]
    if goal == "auto" and not wanted:
        return [f"Is a lower or a higher {metric} better? Set {section}.goal=min or max."]
    return []


def goal_of(config: Config, metric: str) -> str | None:
    """Whether "min" or "max" is better for this key of the metrics. None if that is unknown."""
    name = metric.removeprefix("eval_").partition("/")[0]
    if scored := metrics_of(config).get(name):
        return scored.goal
    return "min" if name == "loss" else config.task.goals.get(name)
