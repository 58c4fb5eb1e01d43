"""Tries the kernels on the device, before anything trains with them."""

from functools import partial
from typing import Any

import torch

from isotrain import (
    Check,
    Config,
    ModelFacts,
    check_kernel,
    check_model_change,
    has_room_for_8b,
    random_inputs,
)
from isotrain_plugins.liger.fusing import fuse, rotary_inputs
from isotrain_plugins.liger.kernels import PLAIN, liger_kernels

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def fault_at_launch(probe: Any, config: Config, facts: ModelFacts) -> str | None:
    """Check a small copy of the model in fp32, then each kernel at the run's sizes and dtype."""
    if probe is None:
        return "no small copy of the model could be built to try it on"
    device, counts = torch.device(facts.device), dict[str, int]()
    whole = check_model_change(
        "a small copy", probe, lambda model: counts.update(fuse(model, liger_kernels())), device
    )
    if whole.ok and not any(counts.values()):
        return "this model has nothing that it can fuse"
    sizes = facts.model_config.get("text_config") or facts.model_config
    dtype = _DTYPES.get(config.train.precision, torch.float32)
    checks = _check_kernels(sizes, 5, device, dtype) if whole.ok else [whole]
    failed = next((check for check in checks if not check.ok), None)
    return None if failed is None else f"it fails on this device, in {failed.name}: {failed.detail}"


def check_machine(device: torch.device) -> list[Check]:
    if device.type != "cuda":
        return _check_kernels(_LLAMA_8B, 2, device, torch.float32)
    dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    tokens = 4096 if has_room_for_8b(device) else 256
    return _check_kernels(_LLAMA_8B, tokens, device, dtype, timed=True)


def _check_kernels(
    config: dict[str, Any],
    tokens: int,
    device: torch.device,
    dtype: torch.dtype,
    timed: bool = False,
) -> list[Check]:
    sizes = _LLAMA_8B | {key: value for key, value in config.items() if isinstance(value, int)}
    width, queries = sizes["hidden_size"], sizes["num_attention_heads"]
    heads = queries, sizes["num_key_value_heads"], sizes.get("head_dim", width // queries)
    gate = random_inputs([(1, tokens, sizes["intermediate_size"])] * 2, device, dtype)
    inputs = {
        "norm": random_inputs([(1, tokens, width), (width,)], device, dtype),
        "rotate": rotary_inputs(heads, tokens, device, dtype),
        "silu_gate": gate,
        "gelu_gate": gate,
    }
    checks = []
    for name, given in inputs.items():
        options = {"eps": 1e-5, "offset": 0.0} if name == "norm" else {}
        fast = partial(getattr(liger_kernels(), name), **options)
        plain = partial(getattr(PLAIN, name), **options)
        checks.append(check_kernel(f"liger, {name}", fast, plain, given, timed=timed))
    return checks
