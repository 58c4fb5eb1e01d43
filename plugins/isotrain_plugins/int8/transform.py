"""Converts a run's model: calibrates once, keeps the findings with the run, and sums them up."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import distributed, nn

from isotrain import Run, UserError
from isotrain_plugins.int8 import adapter_plugins, two_copies
from isotrain_plugins.int8.backends.choice import Choice, choose
from isotrain_plugins.int8.calibration import calibration_inputs
from isotrain_plugins.int8.convert import Converter, Finding
from isotrain_plugins.int8.experts import convert_experts
from isotrain_plugins.int8.selection import chosen_layers, mistakes

STATE_VERSION = 1
_CALIBRATION_OPTIONS = ("mode", "outliers", "calibration_tokens")


def transform(model: nn.Module, run: Run) -> None:
    options, state = run.config.plugins.int8, run.state("int8")
    if found := mistakes(model, options):
        raise UserError(*found)
    choice = choose(run.device, options.backend, options.tensor_cores)
    converter = Converter(options, choice, run.initial_value, run.device)
    layers = chosen_layers(model, options)

    settings = {key: getattr(options, key) for key in _CALIBRATION_OPTIONS}
    if not _can_reuse(state.get("calibration"), settings, layers):
        surveyed = _from_rank_zero(_survey(model, layers, converter, run), run)
        state["calibration"] = {"version": STATE_VERSION, "settings": settings, "layers": surveyed}
    findings = {name: Finding(**entry) for name, entry in state["calibration"]["layers"].items()}

    described = converter.replace(model, layers, findings, two_copies(run))
    state["summary"] = summary = _summary(options.mode, choice, described, layers, run.dtype)
    for key, value in convert_experts(model, run).items():
        summary[key] += value
    summary["baseline"]["bytes"] = summary["float_bytes"]
    for line in _notes(summary, run):
        run.note(line)


def _can_reuse(
    stored: dict[str, Any] | None, settings: dict[str, Any], layers: Mapping[str, nn.Module]
) -> bool:
    """Only `eval` and `generate` can change these settings; a resumed run cannot."""
    if stored is None:
        return False
    if stored["version"] > STATE_VERSION:
        raise UserError("This run's int8 state is from a newer Isotrain. Upgrade Isotrain.")
    return stored["settings"] == settings and layers.keys() <= stored["layers"].keys()


def _survey(
    model: nn.Module, layers: Mapping[str, nn.Module], converter: Converter, run: Run
) -> dict[str, Any]:
    if run.rank != 0:
        return {}
    inputs = calibration_inputs(run, converter.options.calibration_tokens)
    dtype = run.dtype if run.device.type == "cuda" else torch.float32
    findings = converter.survey(model, layers, inputs, dtype)
    return {name: dataclasses.asdict(finding) for name, finding in findings.items()}


def _from_rank_zero(value: dict[str, Any], run: Run) -> dict[str, Any]:
    """If each rank calibrated, a near tie could give the ranks different outlier columns."""
    if run.world_size == 1:
        return value
    text = torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8, device=run.device)
    size = torch.tensor([len(text)], device=run.device)
    distributed.broadcast(size, src=0)
    distributed.broadcast(text.resize_(int(size)), src=0)
    return json.loads(text.cpu().numpy().tobytes())


def _summary(
    mode: str,
    choice: Choice,
    described: dict[str, dict[str, Any]],
    layers: Mapping[str, Any],
    dtype: torch.dtype,
) -> dict[str, Any]:
    converted = [name for name, entry in described.items() if entry["backend"] != "float"]
    weights = sum(layers[name].weight.numel() for name in converted)
    float_bytes = weights * dtype.itemsize
    # In mode=train the float weights stay, with an int8 copy beside them during a step.
    held = sum(described[name]["bytes"] for name in converted) if mode == "frozen" else float_bytes
    return {
        "mode": mode,
        "backend": choice.backend.name,
        "passed_over": choice.passed_over,
        "converted": len(converted),
        "left_in_float": len(described) - len(converted),
        "fp32_bytes": weights * 4,
        "float_bytes": float_bytes,
        "bytes": held,
        "bytes_saved": float_bytes - held,
        "baseline": {"what": "the same layers in floating point", "bytes": float_bytes},
        "layers": described,
    }


def _notes(summary: dict[str, Any], run: Run) -> list[str]:
    if run.rank != 0:
        return []
    backend = summary["backend"]
    notes = [
        f"int8: the {backend} back end stands in for the faster {name}, because {cause}."
        for name, cause in summary["passed_over"].items()
    ]
    if backend == "dequantised":
        notes.append("int8: as a last resort, weights are dequantised and multiplied as floats.")
    if backend == "bitsandbytes" and run.purpose == "train" and not two_copies(run):
        notes.append(
            "int8: this back end transposes each weight in each backward pass. If memory allows, "
            "plugins.int8.transposed_copy=true spares that."
        )
    left = {name: entry["reason"] for name, entry in summary["layers"].items() if "reason" in entry}
    for reason in dict.fromkeys(left.values()):
        names = [name for name in left if left[name] == reason]
        others = f" and {len(names) - 1} more stay" if len(names) > 1 else " stays"
        notes.append(f"int8: {names[0]}{others} in floating point: {reason}.")
    if run.purpose == "train" and summary["mode"] == "frozen" and not adapter_plugins(run.config):
        notes.append(
            "int8: the converted layers are frozen, so only the rest of the model trains. To adapt "
            "them, add plugins.lora.enabled=true or plugins.int8.mode=train."
        )
    return notes
