"""What a job must ask of a scheduler, by the plan of its layout."""

from dataclasses import replace

from isotrain.config.schema import Config
from isotrain.job import HostNeeds
from isotrain.plan.planning import make_plan
from isotrain.plan.workload import GIB

# Nothing here knows the nodes' devices. The host's share hardly depends on them.
_ASSUMED_GIB = 80.0
_PROCESS_BYTES = {"cuda": 8 * GIB, "cpu": 2 * GIB}  # the libraries, and a weight that is being read
_MARGIN = 1.25


def host_needs(config: Config) -> HostNeeds:
    cluster = replace(config.cluster, memory_gb=config.cluster.memory_gb or _ASSUMED_GIB)
    # Flash attention cannot be built without a GPU, and needs no more than the model's default.
    model = (
        replace(config.model, attention=None)
        if "flash" in str(config.model.attention)
        else config.model
    )
    device = "cuda" if cluster.on_gpus else "cpu"
    plan = make_plan(replace(config, cluster=cluster, model=model), device, top=0)  # type: ignore[arg-type]
    stages = plan.given.stages
    saved = max(stage.checkpoint_bytes for stage in stages)
    held = max(stage.host_bytes + stage.peak.total * (device == "cpu") for stage in stages)
    ranks = cluster.devices * (_PROCESS_BYTES[device] + held + saved)
    return HostNeeds(int(_MARGIN * ranks), cluster.devices * saved)
