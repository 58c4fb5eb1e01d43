"""Where deferring the reduction cannot work, or would not pay."""

from __future__ import annotations

from typing import TYPE_CHECKING

from isotrain import NotNeeded, plugins_with

if TYPE_CHECKING:
    from isotrain import Config, ModelFacts

_GIB = 2**30
_USABLE = 0.8  # of a device's memory; the rest is left to activations and buffers

# These make DeepSpeed reduce in a way of its own.
_OWN_REDUCTION = (
    "data_types.grad_accum_dtype",
    "gradient_predivide_factor",
    "prescale_gradients",
    "sparse_gradients",
    "zero_optimization.mics_shard_size",
    "zero_optimization.zenflow",
    "zero_optimization.zero_quantized_gradients",
)


def reason_to_stand_down(config: Config, facts: ModelFacts) -> str | None:
    parallel = config.parallel
    if config.replicas == 1:
        return NotNeeded("there is one data-parallel rank, so no gradient is reduced")
    if config.train.exact:
        return NotNeeded("train.exact already reduces once per step, in whole numbers")
    if parallel.zero == 0:
        return NotNeeded("parallel.zero=0 has no shards, and already reduces once per step")
    for key in _OWN_REDUCTION:
        if _is_set(config, key):
            return f"deepspeed.{key} asks for DeepSpeed's own reduction"
    auto = config.plugins.deferred_reduce.enabled == "auto"
    if auto and facts.device == "cuda" and parallel.zero == 3:
        if config.cluster.hosts == 1:
            return "ZeRO-3 within one host of GPUs already hides its reduction behind the passes"
        if _one_micro_batch(config):
            return "ZeRO-3 on GPUs already reduce-scatters a step's only micro-batch"
    return _does_not_fit(config, facts)


def _is_set(config: Config, key: str) -> bool:
    value: object = config.deepspeed
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    neutral = {"gradient_predivide_factor": 1, "zero_optimization.mics_shard_size": -1}
    return value not in (None, neutral.get(key, False))


def _one_micro_batch(config: Config) -> bool:
    train = config.train
    if not isinstance(train.micro_batch, int) or train.micro_tokens:
        return False
    return config.rows_per_rank <= train.micro_batch


def _does_not_fit(config: Config, facts: ModelFacts) -> str | None:
    parallel, ranks = config.parallel, config.replicas
    in_fp32 = config.train.precision == "fp32"
    if parallel.zero == 1 and in_fp32:
        return None  # ZeRO-1 holds this gradient anyway
    if plugins_with("TRAINS_FEW_PARAMETERS", config):
        return None  # only the adapters have gradients
    trained = facts.parameters / parallel.model_parallel_size
    on_device = facts.device == "cpu" or not parallel.offloads_optimizer
    weights = trained * (4 if in_fp32 else 2)
    if parallel.zero == 3:
        weights /= ranks
    if facts.device == "cuda" and parallel.offloads_parameters:
        weights = 0
    state = 4 + config.optimizer.state_bytes  # with the fp32 masters
    shards = trained / ranks * (4 + state if on_device else 4)
    gradient = 4 * trained
    needed = weights + shards + gradient
    if needed <= _USABLE * facts.device_bytes:
        return None
    return (
        f"an unsharded fp32 gradient of {gradient / _GIB:.3g} GiB does not fit: a rank would hold "
        f"{needed / _GIB:.3g} GiB before activations, of its {facts.device_bytes / _GIB:.3g} GiB"
    )
