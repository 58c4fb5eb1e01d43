"""Refuses combinations of keys that cannot work."""

import math
from collections.abc import Callable, Iterable, Iterator

from isotrain.config.metrics import check_metrics
from isotrain.config.schema import Config
from isotrain.config.sections.cluster import split_address
from isotrain.config.suggest import one_of


def check_combinations(config: Config, doubtful: set[str]) -> list[str]:
    """Skips a check that reads a `doubtful` section, since a mistake there would mislead it."""
    checks: list[tuple[Callable[[Config], Iterable[str]], set[str]]] = [
        (_model, {"model"}),
        (_layout, {"cluster", "parallel"}),
        (config.task.check, {"task", "data", "model", "train", "parallel"}),
        (config.optimizer.check, {"optimizer", "parallel"}),
        (config.schedule.check, {"optimizer", "schedule"}),
        (_stream, {"data", "train", "eval", "checkpoint"}),
        (_rollout, {"task", "data", "parallel"}),
        (_branch, {"run"}),
        (_cluster, {"cluster"}),
        (_exact, {"train", "parallel", "optimizer", "model"}),
        (check_metrics, {"eval", "data", "parallel"}),
    ]
    return [text for check, reads in checks if not reads & doubtful for text in check(config)]


def _model(config: Config) -> Iterator[str]:
    model = config.model
    if model.name is None and "model_type" not in model.config:
        yield "No model is named. Set model.name, or model.config.model_type to start from scratch."
    elif model.name is None and model.pretrained:
        yield "Without model.name there are no weights to load. Set model.pretrained=false."


def _layout(config: Config) -> Iterator[str]:
    cluster, parallel = config.cluster, config.parallel
    zero, tensor, pipeline = parallel.zero, parallel.tensor, parallel.pipeline
    degrees = {key: degree for key, degree in config.degrees.items() if key != "data"}
    if cluster.world_size % (group_size := math.prod(degrees.values())):
        split = one_of((f"parallel.{k}={v}" for k, v in degrees.items() if v > 1), "times")
        yield (
            f"{split} needs a multiple of {group_size} ranks, and cluster.hosts="
            f"{cluster.hosts} times cluster.devices={cluster.devices} gives {cluster.world_size}."
            " Change cluster.devices or the split."
        )
    if pipeline > 1 and zero > 1:
        yield (
            f"parallel.pipeline={pipeline} cannot run with parallel.zero={zero}, because each stage"
            " accumulates whole gradients. Use parallel.zero=0 or 1."
        )
    offload = f"parallel.offload={parallel.offload}"
    if tensor > 1 and parallel.offloads_parameters and pipeline == 1:
        yield (
            f"parallel.tensor={tensor} cannot run with {offload}, which needs ZeRO-3. Use"
            " parallel.tensor=1 with parallel.zero=3, or parallel.offload=optimizer with"
            " parallel.zero=1 or 2."
        )
    elif tensor > 1 and zero == 3:
        yield (
            f"parallel.tensor={tensor} cannot run with parallel.zero=3, because both split the"
            " weights. Use parallel.zero=0, 1 or 2."
        )
    for axis in ("tensor", "context"):
        if parallel.expert > 1 and degrees[axis] > 1:
            yield f"parallel.expert cannot split the experts beside parallel.{axis}. Remove one."
    if parallel.sequence and tensor == 1:
        yield "parallel.sequence=true shards among tensor ranks. Set parallel.tensor to 2 or more."
    if parallel.offload != "none" and pipeline > 1:
        yield f"{offload} cannot run with parallel.pipeline={pipeline}. Drop one of them."
    elif parallel.offload == "optimizer" and zero == 0:
        yield "parallel.offload=optimizer needs a sharded optimizer. Set parallel.zero=1, 2 or 3."
    elif parallel.offloads_parameters and zero != 3 and tensor == 1:
        yield f"{offload} cannot run with parallel.zero={zero}. Set parallel.zero=3."


def _branch(config: Config) -> Iterator[str]:
    for key in ("branch_step", "branch_place"):
        if getattr(config.run, key) and not config.run.branch_from:
            yield f"run.{key} has no effect without run.branch_from=RUN. Add that, or remove it."


def _stream(config: Config) -> Iterator[str]:
    data, train = config.data, config.train
    if not data.stream:
        return
    if not (train.steps or train.tokens):
        yield "data.stream=true knows no epoch's length. Set train.tokens or train.steps."
    for section in ("eval", "checkpoint"):
        if getattr(config, section).per_epoch:
            yield f"data.stream=true knows no epoch's length. Use {section}.every."
    if data.limit:
        yield "data.stream=true does not take data.limit. Use train.tokens."


def _rollout(config: Config) -> Iterator[str]:
    task, data = config.task, config.data
    if not task.has_rollout:
        return
    start = f"task={task.name} makes its rows from the current weights"
    if split := config.parallel.obstacle_to_decoding:
        yield f"{start}, and cannot decode under {split}. Use parallel.zero or parallel.tensor."
    for key in ("pack", "stream", "train_on_prompts"):
        if getattr(data, key):
            yield f"{start}, and needs each stored prompt by itself. Set data.{key}=false."
    if task.needs_reference:
        yield f"{start}, so no reference can be computed ahead. Its class must not ask for one."


def _exact(config: Config) -> Iterator[str]:
    if not config.train.exact:
        return
    parallel, zero = config.parallel, config.deepspeed.get("zero_optimization")
    obstacles = {
        "parallel.tensor, which adds up the parts of each product": parallel.tensor > 1,
        "parallel.context, which adds up the parts of each row": parallel.context > 1,
        "parallel.expert, whose products take several ranks' rows": parallel.expert > 1,
        "parallel.offload, which updates on another kind of device": parallel.offload != "none",
        "train.precision=fp16, whose loss scale may vary": config.train.precision == "fp16",
        "train.compile, which chooses its kernels anew": config.train.compile,
        f"optimizer={config.optimizer.name}, which has no exact update": (
            not config.optimizer.can_be_exact
        ),
        "deepspeed.data_types, which each ZeRO stage applies its own way": (
            "data_types" in config.deepspeed
        ),
    }
    if isinstance(zero, dict):
        for key, value in zero.items():
            if any(word in key for word in ("quantized", "hpz", "mics", "zenflow")):
                obstacles[f"deepspeed.zero_optimization.{key}"] = value not in (False, None, -1)
    for obstacle, applies in obstacles.items():
        if applies:
            yield f"train.exact=true cannot run with {obstacle}. Remove one of them."


def _cluster(config: Config) -> Iterator[str]:
    cluster = config.cluster
    member_refusals = list(cluster.check(config))
    if cluster.address is not None:
        try:
            split_address(cluster.address)
        except ValueError as error:
            yield str(error)
    if (cluster.min_hosts or 0) > cluster.hosts:
        yield f"cluster.min_hosts={cluster.min_hosts} is more than cluster.hosts={cluster.hosts}."
    elif cluster.min_hosts and cluster.hosts > 1 and not cluster.can_lose_hosts:
        yield (
            "cluster.min_hosts needs cluster=ssh, or hosts that are each started with "
            "cluster.address. Remove it, and use cluster.restarts."
        )
    if cluster.name != "local" and cluster.host_rank:
        yield f"cluster={cluster.name} numbers the hosts. Remove cluster.host_rank."
    elif cluster.host_rank >= cluster.hosts:
        yield (
            f"cluster.host_rank={cluster.host_rank} is not among cluster.hosts={cluster.hosts}. "
            "Hosts count from 0, and each needs the total in cluster.hosts."
        )
    elif cluster.address is not None and cluster.hosts == 1 and not member_refusals:
        yield (
            "cluster.address is set, but cluster.hosts is 1. Give the number of hosts, "
            "or remove the address."
        )
    yield from member_refusals
