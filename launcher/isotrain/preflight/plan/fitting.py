"""Searches for the micro-batch, and the plugins' `auto` options, that fit in memory.

The plugins' options come first: the fastest with which the smallest micro-batch fits, since saving
memory costs more time than a larger micro-batch gains. The micro-batch then fills what is left.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from isotrain.config.plugins import PluginSections
from isotrain.config.schema import Config
from isotrain.data.batches.micro import fewest_for_pipeline
from isotrain.preflight.plan.predict import Planner
from isotrain.preflight.plan.step import StageCost
from isotrain.preflight.plan.workload import Layout
from isotrain.runtime.plugin_manager import Plugins

Choice = dict[str, dict[str, Any]]  # plugin -> option -> value

# Of the usable memory. On a GPU the rest is for what no trial shows: the gaps that micro-batches of
# changing sizes leave in the allocator, NCCL's later buffers, and weights that ZeRO-3 frees late.
_SHARE_FOR_PASSES = {"cuda": 0.9, "cpu": 1.0}


def memory_choices(config: Config, plugins: Plugins, skeleton: Any) -> list[Choice]:
    """From the fastest to the leanest. Each plugin reaches its leanest before the next starts."""
    offered = plugins.by_plugin("memory_choices", model=skeleton, config=config).items()
    choices: list[Choice] = [{name: values[0] for name, values in offered if values}]
    for name, values in offered:
        choices += [choices[-1] | {name: options} for options in values[1:]]
    return choices


def with_choice(config: Config, choice: Choice) -> Config:
    if not choice:
        return config
    chosen = {name: replace(config.plugins[name], **values) for name, values in choice.items()}
    return replace(config, plugins=PluginSections({**config.plugins, **chosen}))


def settings_of(choice: Choice) -> dict[str, Any]:
    return {
        f"plugins.{name}.{key}": round(value, 3) if isinstance(value, float) else value
        for name, values in choice.items()
        for key, value in values.items()
    }


def leaves_rows_open(config: Config) -> bool:
    train = config.train
    return train.micro_batch == "auto" and train.micro_tokens is None and not train.one_row_per_pass


def spare_in(stage: StageCost, usable: int, share: float) -> float:
    return min(usable - stage.peak.total, share * usable - stage.cost.passes.total)


class Fitting:
    def __init__(self, planner: Planner, config: Config, plugins: Plugins) -> None:
        self.planner, self._share = planner, _SHARE_FOR_PASSES[planner.workload.facts.device]
        self.choices = memory_choices(config, plugins, planner.workload.skeleton)
        # The smallest layout has the config's micro-batch, or one row if that is `auto`.
        layout, train = Layout(config, plugins, 1), config.train
        if train.micro_tokens:
            rows = math.ceil(train.micro_tokens / planner.workload.length)
            layout = replace(layout, rows=min(layout.most_rows, rows))
        elif isinstance(train.micro_batch, int):
            layout = layout.evened(train.micro_batch)
        self._smallest = layout
        self._most_rows = max(1, layout.most_rows // fewest_for_pipeline(config.parallel.pipeline))
        if train.one_row_per_pass:
            self._most_rows = 1

    def layout(self, choice: int, rows: int | None = None) -> Layout:
        config = with_choice(self._smallest.config, self.choices[choice])
        return replace(self._smallest, config=config, rows=rows or self._smallest.rows)

    def spare_bytes(self, layout: Layout, share: float, rough: bool = False) -> float:
        """Bytes left (negative: lacking) if the passes may take this share of the usable memory."""
        prediction = self.planner.predict(layout, rough=rough)
        return min(spare_in(stage, prediction.usable_bytes, share) for stage in prediction.stages)

    def fits(self, layout: Layout, rough: bool = False) -> bool:
        return self.spare_bytes(layout, self._share, rough) >= 0

    def fastest_choice(self, guess: int) -> int:
        """The fastest choice that fits, or else the leanest."""
        count = len(self.choices)
        if count == 1:
            return 0
        fitting = largest_fitting(lambda n: self.fits(self.layout(count - n)), count, count - guess)
        return count - max(1, fitting)

    def most_rows(self, choice: int, guess: int) -> int:
        """The most rows that fit, or 0. A single row may also use the safety margin."""
        rows = largest_fitting(lambda n: self.fits(self.layout(choice, n)), self._most_rows, guess)
        if rows == 0 and self.spare_bytes(self.layout(choice, 1), share=1.0) >= 0:
            return 1
        return rows

    def planned_choice(self) -> int:
        def excess(choice: int) -> float:
            return -self.spare_bytes(self.layout(choice), self._share)

        last = len(self.choices) - 1
        if last == 0 or (fastest := excess(0)) <= 0:
            return 0
        if (leanest := excess(last)) > 0:
            return last
        return self.fastest_choice(guess=math.ceil(last * fastest / (fastest - leanest)))

    def planned_rows(self, choice: int) -> int:
        def roughly_fits(rows: int) -> bool:
            return self.fits(self.layout(choice, rows), rough=True)

        most = self._most_rows
        # A single micro-batch may fit where several smaller ones do not, since no gradients of
        # an earlier pass are held beside it.
        if roughly_fits(most) and self.fits(self.layout(choice, most)):
            return most
        return self.most_rows(choice, guess=largest_fitting(roughly_fits, most, 1))


def largest_fitting(fits: Callable[[int], bool], most: int, guess: int) -> int:
    """The largest of 1 to `most` that fits, or 0. It never tries far above a size that did."""
    low, high = 0, most + 1  # the largest known to fit, and the smallest known not to
    size, stride = max(1, min(guess, most)), 1
    while low < size < high:  # Move away from the guess in doubling strides, then bisect.
        if fits(size):
            low, size = size, min(most, size + stride)
        else:
            high, size = size, max(1, size - stride)
        stride *= 2
    return low + bisect.bisect_left(range(low + 1, high), True, key=lambda size: not fits(size))
