"""DeepSpeed's settings for a run: our defaults, with the user's over them."""

from difflib import get_close_matches
from typing import Any

from deepspeed.runtime.config import DeepSpeedConfig
from pydantic import ValidationError

from isotrain.config.merging import merged
from isotrain.config.schema import Config

_LARGEST_BUCKET = 50_000_000  # elements
_BUCKET_WITHOUT_ZERO = 5_000_000  # about DDP's size; a bucket may overrun it by one weight

# Features that take over what Isotrain does itself, and what to use in their place.
_REPLACED = {
    "tensor_parallel": "Use parallel.tensor.",
    "data_parallel_size": "Data parallelism takes the ranks that the other splits leave.",
    "expert_parallel": "Use parallel.expert.",
    "managed_gradient_accumulation": "Use train.global_batch and train.micro_batch.",
    "data_efficiency": "Isotrain orders the rows itself. Remove it.",
    "elasticity": "A run resumes on any number of ranks. Remove it.",
    "autotuning": "Use `isotrain plan`.",
    "hybrid_engine": "It serves generation inside RLHF. Remove it.",
    "compile": "Use train.compile.",
    "activation_checkpointing": "Hugging Face models ignore it; `isotrain plugins` lists ours.",
    "torch_autocast": "Use train.precision.",
    "checkpoint": "Isotrain writes its own checkpoints. Use checkpoint.every.",
}


def engine_settings(config: Config, micro_batch: int, parameters: int) -> dict[str, Any]:
    parallel, precision = config.parallel, config.train.precision
    bucket = min(_LARGEST_BUCKET if parallel.zero else _BUCKET_WITHOUT_ZERO, parameters + 1024)
    zero: dict[str, Any] = {
        "stage": parallel.zero,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": 10 * _LARGEST_BUCKET,
    }
    # DeepSpeed's default is less than one of an 8B model's MLP matrices. This is about a layer.
    prefetch = min(parameters // 32, 10 * _LARGEST_BUCKET)
    given = config.deepspeed.get("zero_optimization") or ()
    if prefetch > _LARGEST_BUCKET and not any("prefetch_bucket_size" in key for key in given):
        zero["stage3_prefetch_bucket_size"] = prefetch
    if parallel.offloads_optimizer:
        zero["offload_optimizer"] = {"device": "cpu"}
    if parallel.offloads_parameters:
        zero["offload_param"] = {"device": "cpu"}
    settings = {
        # The engine is told when a step ends, since the number of micro-batches may vary.
        "train_micro_batch_size_per_gpu": micro_batch,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": config.train.clip or 0.0,
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16"},
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "timers": {"throughput": {"enabled": False}},
    }
    # accumulation.py adds up in fp32 in the other layouts.
    in_pipeline = parallel.pipeline > 1 and parallel.zero == 0 and precision == "bf16"
    sharded = parallel.zero == 3 or (parallel.zero == 2 and parallel.offload == "none")
    if in_pipeline or (sharded and precision in ("bf16", "fp16")):
        settings["data_types"] = {"grad_accum_dtype": "fp32"}
    if in_pipeline and "data_types" not in config.deepspeed:
        zero["stage"] = 1  # DeepSpeed uses the same optimizer at stage 0, but refuses fp32 sums.
    return merged(settings, config.deepspeed)


def check_settings(config: Config) -> list[str]:
    """Why DeepSpeed would refuse or ignore the user's settings."""
    if not config.deepspeed:
        return []
    problems = [
        f"deepspeed.{key} cannot be used. {fix}"
        for key, fix in _REPLACED.items()
        if key in config.deepspeed
    ]
    settings = _KeyRecorder(engine_settings(config, 1, _LARGEST_BUCKET))
    zero = settings["zero_optimization"]
    for key in ("offload_optimizer", "offload_param"):
        offload = zero.get(key) if isinstance(zero, dict) else None
        if isinstance(offload, dict) and offload.get("device") == "nvme":
            problems.append(f"deepspeed.zero_optimization.{key}: NVMe is not supported. Use cpu.")
    if problems:
        return problems
    try:
        DeepSpeedConfig(settings)
    except ValidationError as error:
        return [
            f"DeepSpeed refuses {'.'.join(map(str, item['loc']))} in its {error.title}: "
            f"{item['msg']}. Correct or remove that deepspeed.* setting."
            for item in error.errors()
        ]
    except Exception as error:
        return [f"DeepSpeed refuses the deepspeed.* settings: {error}"]
    for key in config.deepspeed:
        if key not in settings.asked:
            nearest = get_close_matches(key, settings.asked, n=1)
            hint = f"Did you mean deepspeed.{nearest[0]}?" if nearest else "Remove it."
            problems.append(f"deepspeed.{key} is not a DeepSpeed setting. {hint}")
    return problems


class _KeyRecorder(dict[str, Any]):
    """Records the keys that DeepSpeed asks for: it has no list of them, and ignores the rest."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.asked: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return super().get(key, default)

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        return super().__getitem__(key)
