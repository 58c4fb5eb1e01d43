"""Chooses how attention keeps the examples of a row apart."""

from dataclasses import dataclass
from typing import Any

import torch

from isotrain.attention.checks import check_attention, flash_keeps_apart, takes_boundaries
from isotrain.attention.routing import MASKED, is_flash
from isotrain.config.schema import Config
from isotrain.config.sections.task import Task
from isotrain.devices import ready
from isotrain.errors import UserError
from isotrain.job import AttentionRoute, ModelFacts
from isotrain.models.description import ModelDescription
from isotrain.models.overrides import layer_settings
from isotrain.models.skeleton import DTYPES
from isotrain.threads import one_thread

_WINDOW = 29  # any will do that is shorter than an example of the check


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
        """A mask costs an unpacked row nothing, so only packed rows hear of it."""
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
    device, dtype = (
        ready(torch.device(facts.device)),
        DTYPES.get(config.train.precision, torch.float32),
    )
    if is_flash(facts.attention) and task.aligned:
        if asked != "auto":
            raise _refusal(asked, f"{facts.attention} takes the boundaries itself")
        if facts.planning or probe is None:
            return Attention("flash", {})
        check = flash_keeps_apart(probe, str(facts.attention), device, dtype)
        return Attention("flash", {}, None if check.ok else check.detail)
    if asked == "mask":
        return Attention("mask", {})
    if obstacle := _obstacle(probe, task, config, facts):
        if asked != "auto":
            raise _refusal(asked, obstacle)
        return Attention("mask", {"by_example": obstacle})

    has_kernel = facts.attention == "sdpa" and facts.device == "cuda" and dtype != torch.float32
    routes: list[AttentionRoute] = ["varlen", "by_example"] if has_kernel else ["by_example"]
    passed_over: dict[str, str] = {}
    for route in routes if asked == "auto" else [asked]:
        fault = None if facts.planning else _kernel_fault(route, model_config, device, dtype)
        if fault is None:
            return Attention(route, passed_over)
        if asked != "auto":
            raise _refusal(asked, fault)
        passed_over[route] = fault
    return Attention("mask", passed_over)


def _obstacle(probe: Any, task: Task, config: Config, facts: ModelFacts) -> str | None:
    asked = config.train.packed_attention
    if not task.aligned:
        return f"task={task.name} has one example in a row"
    if facts.attention not in MASKED:
        return f"{facts.attention} makes masks of its own"
    if asked == "varlen" and facts.attention != "sdpa":
        return f"it stands in for sdpa, not for {facts.attention} attention"
    if probe is None:
        return "no small copy of the model could be built to try it on"
    if not (check := takes_boundaries(probe)).ok:
        return f"this model needs its masks ({check.detail})"
    return None


def _kernel_fault(
    route: AttentionRoute, model_config: Any, device: torch.device, dtype: torch.dtype
) -> str | None:
    sizes = ("num_attention_heads", "num_key_value_heads", "head_dim", "hidden_size")
    kinds = layer_settings(model_config, *sizes, "sliding_window")
    for queries, keys, size, width, slides in kinds:
        heads, keys = (4, 2, 64), keys or queries
        if isinstance(queries, int) and isinstance(keys, int) and queries % keys == 0:
            heads = (queries, keys, size or width // queries)
        for window in (None, _WINDOW) if slides else (None,):
            if not (check := check_attention(route, device, dtype, heads, window=window)).ok:
                return f"on this device {check.detail}"
    return None


def _refusal(asked: str, reason: str) -> UserError:
    return UserError(f"train.packed_attention={asked} cannot work here: {reason}. Use auto.")
