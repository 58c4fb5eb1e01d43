"""Finds what is at fault, by turning plugins and settings off in turn."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from isotrain.config.convert import changed, flatten
from isotrain.config.options import Mark
from isotrain.config.plugins import plugin_mark, plugin_of, to_plain
from isotrain.config.schema import Config
from isotrain.config.validate import show
from isotrain.tools.verify import no_dropout
from isotrain.tools.verify.variants import PLAIN_PATHS, Changes, layout_options

_DATA_RANKS = "data ranks"  # not a config key: `without` turns it into hosts and devices
_UNSET = object()  # the value of a `deepspeed.*` key that a suspect's changes remove


@dataclass(frozen=True)
class Suspect:
    name: str
    off: Changes


@dataclass(frozen=True)
class Blame:
    culprits: tuple[Suspect, ...]  # with all of these off, the run matches; empty if nothing helps
    needed: tuple[Suspect, ...]  # the run is refused without these, so they are not cleared


def find_culprits(
    suspects: Sequence[Suspect], agrees_without: Callable[[list[Suspect]], bool | None]
) -> Blame:
    """`agrees_without` answers None for a config that is refused.

    Suspects go off one after another and stay off, so two faults cannot cover for each other.
    The suspect whose removal makes the run match is a culprit. The search then repeats among the
    suspects before it.
    """
    culprits: list[Suspect] = []
    needed: list[Suspect] = []
    left = list(suspects)
    while left:
        off: list[Suspect] = []
        for suspect in left:
            # In a later round, the trial with all of `left` off is known to match: it ended the
            # round before.
            known = bool(culprits) and len(off) == len(left) - 1
            agrees = known or agrees_without([*off, suspect, *culprits])
            if agrees:
                culprits.insert(0, suspect)
                break
            if agrees is None:
                needed.append(suspect)
            else:
                off.append(suspect)
        else:
            culprits = [*off, *culprits] if culprits else []
            break
        left = [] if not off or agrees_without(culprits) else off
    return Blame(tuple(culprits), tuple(s for s in needed if s not in culprits))


def suspects_in(config: Config, active: Sequence[str]) -> list[Suspect]:
    """In the order in which they go off: third parties' plugins first, and the ranks last."""

    def plugin_order(name: str) -> tuple[bool, bool]:
        section = config.plugins[name]
        return plugin_of(section).source.built_in, plugin_mark(section) is Mark.MEANING

    values = flatten(config)

    def setting(key: str, default: object, also: Changes | None = None) -> list[Suspect]:
        off = {key: default, **(also or {})}
        return [Suspect(f"{key}={show(values[key])}", off)] if values[key] != default else []

    found: list[Suspect] = []
    for key, default in layout_options(config).items():
        found += setting(key, default)
    found += [
        Suspect(f"plugin {name}", {f"plugins.{name}.enabled": False})
        for name in sorted(active, key=plugin_order)
        if name != no_dropout.NAME
    ]
    found += [
        Suspect(f"{key}={show(value)}", {key: _UNSET})
        for key, value in values.items()
        if key.startswith("deepspeed.")
    ]
    found += setting("train.precision", "fp32")
    if (unrounded := config.optimizer.unrounded()) != config.optimizer:
        name = f"optimizer.name={config.optimizer.name}"
        found.append(Suspect(name, {"optimizer": to_plain(unrounded)}))
    for key, plain in PLAIN_PATHS.items():
        found += setting(key, plain)
    found += [
        *setting("parallel.offload", "none"),
        *setting("parallel.sequence", False),
        *setting("parallel.zero", 0, {"parallel.offload": "none"}),
        *setting("parallel.tensor", 1, {"parallel.sequence": False}),
        *setting("parallel.pipeline", 1),
        *setting("parallel.context", 1),
        *setting("parallel.expert", 1),
        *setting("cluster.hosts", 1),
    ]
    rows, micro_batch = config.train.global_batch, config.train.micro_batch
    if (data_ranks := config.degrees["data"]) > 1:
        found.append(Suspect(f"data parallelism over {data_ranks} ranks", {_DATA_RANKS: 1}))
    if not isinstance(micro_batch, int) or micro_batch < rows:
        found.append(Suspect("gradient accumulation", {"train.micro_batch": rows}))
    if rows > 1 and micro_batch != 1:
        found.append(Suspect("several rows in one pass", {"train.micro_batch": 1}))
    return found


def without(config: Config, suspects: Sequence[Suspect]) -> Config:
    values = flatten(config)
    changes = {key: value for key, value in values.items() if key.startswith("deepspeed.")}
    for suspect in suspects:
        changes |= suspect.off
    changes = {key: value for key, value in changes.items() if value is not _UNSET}
    data_ranks = changes.pop(_DATA_RANKS, config.degrees["data"])
    now = values | changes
    ranks = math.prod(now.get(f"parallel.{axis}", data_ranks) for axis in config.degrees)
    hosts = math.gcd(ranks, now["cluster.hosts"])
    cluster = {"cluster.hosts": hosts, "cluster.devices": ranks // hosts}
    return changed(config, {"deepspeed": {}, **changes, **cluster})
