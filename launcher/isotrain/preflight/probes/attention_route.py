"""Chooses how attention keeps the examples of a row apart, and proves it against a mask."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from isotrain.config.schema import Config
from isotrain.config.sections.task import Task
from isotrain.config.sections.training import AttentionRoute
from isotrain.data.batches.collate import Collator, MicroBatch
from isotrain.data.rows import Row
from isotrain.model.attention.boundaries import Boundaries
from isotrain.model.attention.dispatch import MASKED, is_flash, with_boundaries
from isotrain.model.config_overrides import layer_settings
from isotrain.model.description import ModelDescription
from isotrain.model.skeleton import DTYPES
from isotrain.runtime.job import ModelFacts
from isotrain.support.check import Check
from isotrain.support.comparison import check_kernel, random_inputs
from isotrain.support.devices import configure_device
from isotrain.support.errors import UserError
from isotrain.support.threads import one_thread

_LENGTHS = (37, 1, 130, 24)  # of the examples in a kernel's check
_WINDOW = 29  # a sliding window; it only has to be shorter than one of those examples
# Examples' lengths, row by row. 23 tokens are more than a small model's sliding window.
_PACKED, _ALONE = [(5, 23, 1, 7), (19, 2)], [(23,), (9,)]
# 16-bit rounding moves the logits far less than this, and attending to another example far more.
_LEAK = 0.05


@dataclass(frozen=True)
class Attention:
    route: AttentionRoute
    passed_over: dict[str, str]  # faster routes, and why each was not taken
    leak: str | None = None  # why packed examples would see each other on this route

    def problems(self, model: str, segmented: bool) -> list[str]:
        if not (self.leak and segmented):
            return []
        return [
            f"With flash attention, the examples of one row would not stay apart in {model}: "
            f"{self.leak}. Use model.attention=sdpa, or data.pack=false."
        ]

    def notes(self, segmented: bool) -> list[str]:
        """A mask costs unpacked rows nothing, so they get a note only about varlen."""
        return [
            f"Attention takes the {self.route} route in place of {route}, because {cause}."
            for route, cause in self.passed_over.items()
            if segmented or route == "varlen"
        ]


@one_thread()
def choose_attention(
    probe: Any, description: ModelDescription, config: Config, facts: ModelFacts
) -> Attention:
    """`probe` is a small copy of the model, or None. A plan trusts the device's kernels."""
    asked, task, model_config = config.train.packed_attention, description.task, description.config
    device = configure_device(torch.device(facts.device))
    dtype = DTYPES.get(config.train.precision, torch.float32)
    if is_flash(facts.attention) and task.aligned and not facts.images:
        if asked != "auto":
            raise _refusal(asked, f"{facts.attention} takes the boundaries itself")
        if facts.planning or probe is None:
            return Attention("flash", {})
        check = flash_keeps_apart(probe, str(facts.attention), device, dtype)
        return Attention("flash", {}, None if check.ok else check.detail)
    if asked == "mask":
        return Attention("mask", {})
    if obstacle := _why_masks_are_needed(probe, task, config, facts):
        _refuse_context_parallel(config, obstacle)
        if asked != "auto":
            raise _refusal(asked, obstacle)
        return Attention("mask", {"by_example": obstacle})

    has_kernel = facts.attention == "sdpa" and facts.device == "cuda" and dtype != torch.float32
    routes: list[AttentionRoute] = ["varlen", "by_example"] if has_kernel else ["by_example"]
    if asked != "auto":
        routes = [asked]
    passed_over: dict[str, str] = {}
    for route in routes:
        fault = None if facts.planning else kernel_fault(route, model_config, device, dtype)
        if fault is None:
            return Attention(route, passed_over)
        if asked != "auto":
            raise _refusal(asked, fault)
        passed_over[route] = fault
    _refuse_context_parallel(config, passed_over["by_example"])
    return Attention("mask", passed_over)


def _refuse_context_parallel(config: Config, cause: str) -> None:
    """Context parallelism cannot fall back on the mask route."""
    if (ranks := config.parallel.context) > 1:
        raise UserError(f"parallel.context={ranks} cannot work here: {cause}. Use 1.")


def _why_masks_are_needed(probe: Any, task: Task, config: Config, facts: ModelFacts) -> str | None:
    asked = config.train.packed_attention
    if not task.aligned:
        return f"task={task.name} has one example in a row"
    if facts.images:
        return "rows with images take the model's own masks"
    if facts.attention not in MASKED:
        return f"{facts.attention} makes masks of its own"
    if asked == "varlen" and facts.attention != "sdpa":
        return f"it stands in for sdpa, not for {facts.attention} attention"
    if probe is None:
        return "no small copy of the model could be built to try it on"
    if not (check := takes_boundaries(probe)).ok:
        return f"this model needs its masks ({check.detail})"
    return None


def kernel_fault(
    route: AttentionRoute,
    model_config: Any,
    device: torch.device,
    dtype: torch.dtype,
    lengths: tuple[int, ...] = _LENGTHS,
) -> str | None:
    for heads, window in heads_and_windows(model_config):
        if not (check := check_attention(route, device, dtype, heads, lengths, window=window)).ok:
            return f"on this device {check.detail}"
    return None


def heads_and_windows(model_config: Any) -> Iterator[tuple[tuple[int, int, int], int | None]]:
    """The `heads` and `window` arguments of `check_attention`, for each kind of layer."""
    sizes = ("num_attention_heads", "num_key_value_heads", "head_dim", "hidden_size")
    kinds = layer_settings(model_config, *sizes, "sliding_window")
    for queries, keys, size, width, slides in kinds:
        heads, keys = (4, 2, 64), keys or queries
        if isinstance(queries, int) and isinstance(keys, int) and queries % keys == 0:
            heads = (queries, keys, size or width // queries)
        yield heads, None
        if slides:
            yield heads, _WINDOW


def _refusal(asked: str, reason: str) -> UserError:
    return UserError(f"train.packed_attention={asked} cannot work here: {reason}. Use auto.")


def check_attention(
    route: AttentionRoute,
    device: torch.device,
    dtype: torch.dtype,
    heads: tuple[int, int, int] = (32, 8, 128),
    lengths: tuple[int, ...] = _LENGTHS,
    *,
    window: int | None = None,
    timed: bool = False,
) -> Check:
    """Try the kernel alone. `heads` are the query heads, the key heads and a head's width."""
    queries, keys, width = heads
    module = SimpleNamespace(num_key_value_groups=queries // keys)
    boundaries = Boundaries(1, lengths, device, route == "varlen", window)
    example = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    square = (example[:, None] == example).tril().triu(1 - (window or len(example))).to(device)
    attend = AttentionInterface().get_interface("sdpa", None)

    def fast(*inputs: Tensor) -> Tensor:
        return attend(module, *(tensor.transpose(1, 2) for tensor in inputs), boundaries)[0]

    def plain(*inputs: Tensor) -> Tensor:
        q, k, v = (t.repeat_interleave(queries // t.shape[2], 2).transpose(1, 2) for t in inputs)
        return F.scaled_dot_product_attention(q, k, v, square).transpose(1, 2)

    shapes = [(1, sum(lengths), count, width) for count in (queries, keys, keys)]
    inputs = random_inputs(shapes, device, dtype)
    return check_kernel(f"attention, {route}", fast, plain, inputs, timed=timed)


def takes_boundaries(probe: Any) -> Check:
    """Whether a small model on the CPU gives the logits that it gives with its own masks."""
    for segments in (_PACKED, _ALONE):
        batch = _batch(probe, segments)
        forward = with_boundaries(probe, batch, "by_example")
        check = _compare(batch, forward, probe, limit=None)
        if not check.ok:
            break
    return check


def flash_keeps_apart(
    probe: Any, implementation: str, device: torch.device, dtype: torch.dtype
) -> Check:
    """Whether the boundaries reach the flash kernel, which depends on the model's own code."""
    try:
        plain, flash = copy.deepcopy(probe).to(device), copy.deepcopy(probe).to(device)
        for parameter in flash.parameters():  # buffers stay in fp32, as in a run
            parameter.data = parameter.data.to(dtype)
        flash.set_attn_implementation(implementation)
    except Exception as error:
        return Check.raised(implementation, error)
    batch = _batch(probe, _PACKED).to(device)
    return _compare(batch, with_boundaries(flash, batch, "flash"), plain, _LEAK)


def _batch(model: Any, segments: list[Any]) -> MicroBatch:
    size = model.config.get_text_config().vocab_size
    ids = [(3 + 7 * np.arange(sum(row)) + len(row)) % size for row in segments]
    rows = [Row(tokens, tokens, lengths) for tokens, lengths in zip(ids, segments, strict=True)]
    return Collator(pad_id=0)(rows)


def _compare(batch: MicroBatch, fast: Any, plain: Any, limit: float | None) -> Check:
    def logits(forward: Any) -> Any:
        return lambda _: forward(**batch.inputs, use_cache=False).logits

    unused_inputs = [torch.zeros(())]
    return check_kernel("attention", logits(fast), logits(plain), unused_inputs, limit=limit)
