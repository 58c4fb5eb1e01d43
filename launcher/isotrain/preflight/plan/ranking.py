"""Tries the layouts that a cluster allows, and orders those that fit by a step's likely time."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from isotrain.config.checks import check_combinations
from isotrain.config.options import Mark
from isotrain.config.plugins import PluginSections, plugin_of
from isotrain.config.schema import Config
from isotrain.config.sections.training import ParallelConfig
from isotrain.config.validate import show
from isotrain.preflight.facts import active_plugins
from isotrain.preflight.plan.fitting import Fitting, memory_choices, with_choice
from isotrain.preflight.plan.predict import Planner, Prediction
from isotrain.preflight.plan.workload import Layout
from isotrain.runtime.hook_checks import hooks_of
from isotrain.runtime.plugin_manager import check_plugins
from isotrain.support.errors import UserError

Switches = dict[str, Any]  # plugin -> the value of its `enabled`

_SECONDS_PER_OPERATION = 1e-5  # to start a kernel, which is why larger micro-batches are faster


@dataclass(frozen=True)
class Speeds:
    """Assumed speeds. They are not measured, since they serve only to rank layouts."""

    tflops: float  # that one device sustains
    within_gbit: float  # from one device to the others of its host
    between_gbit: float  # from one host to the others

    @classmethod
    def usual(cls, device: str, precision: str) -> "Speeds":
        if device == "cpu":
            return cls(0.05, 20, 10)
        return cls(30 if precision == "fp32" else 300, 1600, 400)

    def seconds(self, prediction: Prediction) -> float:
        computing = max(
            stage.flops / (self.tflops * 1e12) + stage.operations * _SECONDS_PER_OPERATION
            for stage in prediction.stages
        )
        wire = prediction.wire
        bits = 8 * (wire.most_within / self.within_gbit + wire.most_between / self.between_gbit)
        return computing / (1 - prediction.bubble) + bits / 1e9


@dataclass(frozen=True)
class Ranked:
    prediction: Prediction
    seconds: float
    overrides: list[str]  # that turn the given config into this layout


def rank_layouts(
    planner: Planner,
    config: Config,
    speeds: Speeds,
    count: int,
    accepts: Callable[[list[str]], bool] = lambda overrides: True,
) -> list[Ranked]:
    """The fastest layouts that fit. Offloading is a last resort, since its cost is not modelled."""
    search = _Search(planner, config, speeds)
    on_gpus = planner.workload.facts.device == "cuda"
    for offload in ("none", "optimizer", "all") if on_gpus else ("none",):
        confirmed = (found for found in search.best_first(offload) if accepts(found.overrides))
        if ranked := list(itertools.islice(_worth_listing(confirmed), count)):
            return sorted(ranked, key=lambda found: found.seconds)
    return []


def _worth_listing(fastest_first: Iterator[Ranked]) -> Iterator[Ranked]:
    """Leaves out a slower way to run the same split, unless it takes less memory."""
    least: dict[ParallelConfig, int] = {}
    for found in fastest_first:
        parallel, peak = found.prediction.layout.config.parallel, found.prediction.peak_bytes
        if parallel not in least or peak < least[parallel]:
            least[parallel] = peak
            yield found


class _Search:
    def __init__(self, planner: Planner, config: Config, speeds: Speeds) -> None:
        self._planner, self._config, self._speeds = planner, config, speeds
        self._passed_checks: dict[Hashable, bool] = {}
        plugins = {name: plugin_of(section) for name, section in config.plugins.items()}
        plugins = {name: plugin for name, plugin in plugins.items() if plugin.mark is Mark.LAYOUT}
        # The value of `enabled` that turns each plugin on: True or "auto".
        on = {
            n: config.plugins[n].enabled or plugin.enabled or True for n, plugin in plugins.items()
        }
        # Plugins that transform the model are tried on and off, unless they are set to "auto".
        # Plugins that only amend the estimate stay on wherever they fit.
        changing = [name for name in plugins if "transform_model" in hooks_of(plugins[name])]
        self._tried_both_ways = {n: on[n] for n in changing if config.plugins[n].enabled != "auto"}
        self._preferred = {
            n: on[n] for n in plugins if "estimate" in hooks_of(plugins[n]) and n not in changing
        }

    def best_first(self, offload: Any) -> Iterator[Ranked]:
        """Rough predictions order the candidates, and a full prediction confirms each."""
        speeds, done = self._speeds, set()
        candidates = [
            (speeds.seconds(rough), rough.peak_bytes, number, rough.layout)
            for number, (parallel, switches) in enumerate(self._families(offload))
            for rough in self._micro_batches(parallel, switches)
        ]
        for _, _, family, layout in sorted(candidates, key=lambda candidate: candidate[:2]):
            if family in done or not self._can_split(layout.config):
                continue
            if (full := self._planner.predict(layout)).fits:
                done.add(family)
                full = self._with_fitted_choices(layout) or full
                yield Ranked(full, speeds.seconds(full), overrides(self._config, full.layout))

    def _with_fitted_choices(self, leanest: Layout) -> Prediction | None:
        """Predict with the choice and rows that a run would take; None if plugins offer none."""
        sections = leanest.config.plugins
        given = {
            n: replace(s, enabled=sections[n].enabled) for n, s in self._config.plugins.items()
        }
        train = replace(leanest.config.train, micro_batch="auto")
        config = replace(leanest.config, plugins=PluginSections(given), train=train)
        fitting = Fitting(self._planner, config, leanest.plugins)
        if len(fitting.choices) == 1:
            return None
        choice = fitting.planned_choice()
        rows = fitting.planned_rows(choice)
        return self._planner.predict(fitting.layout(choice).evened(rows)) if rows else None

    def _families(self, offload: Any) -> Iterator[tuple[ParallelConfig, Switches]]:
        """A family is a split, a ZeRO stage and the plugins' switches, with any micro-batch."""
        cluster = self._config.cluster
        given = replace(self._config.parallel, sequence=False, offload=offload)
        # The first candidate wins a tie. So the given setting comes first, and a plugin that makes
        # no difference keeps it.
        choices = []
        for name, on in self._tried_both_ways.items():
            values = (on, False) if self._config.plugins[name].enabled else (False, on)
            choices.append([(name, value) for value in values])
        for tensor in _divisors(cluster.devices):  # a tensor group talks too much to leave its host
            for pipeline in _divisors(cluster.world_size // tensor):
                if not self._planner.workload.divides(tensor, pipeline):
                    continue
                family = replace(given, tensor=tensor, pipeline=pipeline)
                zero_is_useless = (
                    cluster.world_size == family.model_parallel_size and offload == "none"
                )
                stages = range(1 if zero_is_useless else 4)
                for zero, switches in itertools.product(stages, itertools.product(*choices)):
                    yield replace(family, zero=zero), dict(switches)

    def _micro_batches(self, parallel: ParallelConfig, switches: Switches) -> Iterator[Prediction]:
        """Rough predictions for the family's first variant that fits, at each size that fits."""
        for others in (self._preferred, dict.fromkeys(self._preferred, False)):
            chosen = switches | others
            rough = self._rough(parallel, chosen, rows=1)
            if rough and not rough.fits and parallel.tensor > 1 and _update_fits(rough):
                rough = self._rough(replace(parallel, sequence=True), chosen, rows=1) or rough
            if rough and rough.fits:
                break
            if rough and not set(rough.layout.plugins.names) & set(self._preferred):
                return
        else:
            return
        yield rough
        layout, most = rough.layout, rough.layout.most_rows
        sizes = {layout.evened(min(2**n, most)).rows for n in range(1, most.bit_length() + 1)}
        if self._config.train.one_row_per_pass:
            return
        for rows in sorted(sizes - {1}):
            larger = self._rough(layout.config.parallel, chosen, rows)
            if not (larger and larger.fits):
                return
            yield larger

    def _rough(self, parallel: ParallelConfig, switches: Switches, rows: int) -> Prediction | None:
        """The candidate's rough prediction, or None if `train` would refuse it."""
        sections, workload = self._config.plugins, self._planner.workload
        switched = {name: replace(sections[name], enabled=on) for name, on in switches.items()}
        plugins = PluginSections({**sections, **switched})
        train = replace(self._config.train, micro_batch=rows, micro_tokens=None)
        config = replace(self._config, parallel=parallel, plugins=plugins, train=train)
        if problems := check_combinations(config, set()) or check_plugins(config):
            return None
        active, _ = active_plugins(config, workload.facts, problems)
        key = tuple(active.implementers("check_model"))
        if key not in self._passed_checks:
            self._passed_checks[key] = not active.model_problems(workload.skeleton, config)
        if problems or not self._passed_checks[key]:
            return None
        leanest = memory_choices(config, active, workload.skeleton)[-1]
        layout = Layout(with_choice(config, leanest), active, rows)
        try:
            return self._planner.predict(layout, rough=True)
        except UserError:  # such as a plugin that refuses this split
            return None

    def _can_split(self, config: Config) -> bool:
        """Whether the trials before launch pass. They are slow, so each kind is tried once."""
        workload, parallel = self._planner.workload, config.parallel
        kinds = {
            ("tensor", parallel.tensor > 1, parallel.sequence): replace(parallel, pipeline=1),
            ("pipeline", parallel.pipeline > 1): replace(parallel, tensor=1, sequence=False),
        }
        for kind, alone in kinds.items():
            if kind not in self._passed_checks:
                problems = workload.split_problems(replace(config, parallel=alone))
                self._passed_checks[kind] = not problems
        return all(self._passed_checks[kind] for kind in kinds)


def overrides(given: Config, layout: Layout) -> list[str]:
    chosen = layout.config
    values = {
        f"parallel.{key}": value
        for key, value in vars(chosen.parallel).items()
        if value != getattr(given.parallel, key)
    }
    if not layout.config.train.one_row_per_pass:
        values["train.micro_batch"] = layout.rows
    for name, section in chosen.plugins.items():
        before = given.plugins[name].enabled
        stays_off = before is False and name not in layout.plugins.names
        if section.enabled != before and not stays_off:
            values[f"plugins.{name}.enabled"] = section.enabled
    return [f"{key}={show(value)}" for key, value in values.items()]


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _update_fits(prediction: Prediction) -> bool:
    return all(stage.cost.update.total <= prediction.usable_bytes for stage in prediction.stages)
