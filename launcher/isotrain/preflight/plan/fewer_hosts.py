"""The layout on which a run goes on when some of its hosts are gone."""

import math
from contextlib import suppress
from typing import Any

from isotrain.config.convert import changed
from isotrain.config.options import Mark
from isotrain.config.plugins import plugin_mark
from isotrain.config.schema import Config
from isotrain.preflight.plan.planning import make_plan
from isotrain.support.errors import UserError


def on_fewer_hosts(config: Config, hosts: int) -> Config:
    """Keep each split that still divides the ranks. If that does not fit, take the plan's best."""
    parallel, ranks = config.parallel, hosts * config.cluster.devices
    changes: dict[str, Any] = {"cluster.hosts": hosts}
    for axis in ("tensor", "context", "expert"):
        changes[f"parallel.{axis}"] = degree = math.gcd(getattr(parallel, axis), ranks)
        ranks //= degree
    changes["parallel.pipeline"] = max(n for n in range(1, parallel.pipeline + 1) if ranks % n == 0)
    changes["parallel.sequence"] = parallel.sequence and changes["parallel.tensor"] > 1
    for name, section in config.plugins.items():
        # Some of them need a split that is now gone, and must then be able to stand down.
        if section.enabled is True and plugin_mark(section) is Mark.LAYOUT:
            changes[f"plugins.{name}.enabled"] = "auto"
    config = changed(config, changes)
    with suppress(UserError):  # A model that cannot be planned is simply tried.
        if not make_plan(config, top=0).given.fits and (ranked := make_plan(config, top=1).ranked):
            return ranked[0].prediction.layout.config
    return config
