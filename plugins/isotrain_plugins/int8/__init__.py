"""int8 linear layers: frozen with float outliers (LLM.int8()), or trained (SwitchBack)."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from isotrain import Mark, UserError, hookimpl, option, plugins_with

if TYPE_CHECKING:
    import torch
    from torch import nn

    from isotrain import Check, Config, ModelFacts, Run

ORDER = 60  # after the adapters, whose base layers it replaces
REPLACES_LINEAR_LAYERS = True
SHRINKS_WEIGHTS = True
ROUNDS = True  # a last-bit difference between layouts can move a value to the next integer


@dataclass(frozen=True)
class Options:
    mode: Literal["frozen", "train"] = option(
        "frozen",
        "`frozen` keeps only int8 weights; `train` trains float weights with int8 products.",
    )
    targets: list[str] = option(["*"], "Patterns for the ends of the names of layers to convert.")
    skip: list[str] = option([], "Patterns of layers to leave in floating point.")
    output_layer: bool = option(False, "Let `targets` match the output layer too.")
    outliers: int | Literal["auto"] = option(
        "auto",
        "Input columns per frozen layer that stay in floating point. `auto`: one in 32, up to 32.",
        minimum=0,
    )
    calibration_tokens: int = option(
        2048, "Tokens on which outliers are chosen and errors measured.", minimum=1
    )
    max_error: float | None = option(
        None, "Layers with a larger relative error stay in floating point.", above=0
    )
    backend: Literal["auto", "vnni", "avx2", "int_mm", "triton", "bitsandbytes", "plain"] = option(
        "auto", "What computes the products. All give the same integers.", mark=Mark.LAYOUT
    )
    tensor_cores: bool = option(
        True, "False avoids int8 instructions, and takes the plain back end.", mark=Mark.LAYOUT
    )
    transposed_copy: bool | Literal["auto"] = option(
        "auto",
        "Hold the int8 weights twice, for a GPU's backward pass. `auto`: on a GPU in mode=train.",
        mark=Mark.LAYOUT,
    )


def two_copies(run: Run) -> bool:
    """Whether each layer also holds a transposed copy of its int8 weights."""
    options = run.config.plugins.int8
    if options.transposed_copy == "auto":
        wanted = options.mode == "train" and run.device_type == "cuda"
    else:
        wanted = options.transposed_copy
    return wanted and run.purpose in ("train", "plan")


def adapter_plugins(config: Config) -> list[str]:
    """The plugins that freeze the model's own weights, and train a few others."""
    return plugins_with("TRAINS_FEW_PARAMETERS", config)


@hookimpl
def check_config(config: Config) -> list[str]:
    options, found = config.plugins.int8, []
    if not options.tensor_cores and options.backend not in ("auto", "plain"):
        found.append(
            f"plugins.int8.tensor_cores=false contradicts plugins.int8.backend={options.backend}. "
            "Remove one of them."
        )
    if options.mode == "train" and options.outliers not in ("auto", 0):
        found.append(
            "plugins.int8.outliers applies to mode=frozen only, since outliers move while weights "
            "train. Remove it, or use plugins.int8.max_error to keep layers in floating point."
        )
    if options.mode == "train" and (names := adapter_plugins(config)):
        found.append(
            f"plugins.int8.mode=train trains the weights that plugins.{names[0]} freezes. "
            "Use plugins.int8.mode=frozen."
        )
    return found


@hookimpl
def stand_down(config: Config, facts: ModelFacts) -> str | None:
    """Probe a named back end before any weight is loaded. `auto` always finds one."""
    import torch

    from isotrain_plugins.int8.backends.choice import choose

    name = config.plugins.int8.backend
    if name == "auto" or (facts.device == "cuda" and not torch.cuda.is_available()):
        return None
    try:
        choose(torch.device(facts.device), name)
    except UserError as error:
        return str(error)
    return None


@hookimpl
def check_model(model: nn.Module, config: Config) -> list[str]:
    from isotrain_plugins.int8 import selection

    options = config.plugins.int8
    return selection.mistakes(model, options) + selection.output_layer_mistakes(model, config)


@hookimpl
def load_state(state: dict[str, Any], run: Run) -> None:
    run.state("int8")["calibration"] = state


@hookimpl
def transform_model(model: nn.Module, run: Run) -> None:
    from isotrain_plugins.int8.experts import convert_experts
    from isotrain_plugins.int8.planning import stand_in
    from isotrain_plugins.int8.transform import transform

    if run.purpose == "plan":
        stand_in(model, run.config.plugins.int8, two_copies(run))
        convert_experts(model, run)
    elif run.purpose != "export":
        transform(model, run)


@hookimpl
def weights_loaded(model: nn.Module, run: Run) -> None:
    from isotrain_plugins.int8.experts import Int8Experts
    from isotrain_plugins.int8.layers import FrozenLinear

    for name, layer in model.named_modules():
        if isinstance(layer, FrozenLinear | Int8Experts):
            run.phase(f"quantising {name}")
            layer.load()


@hookimpl
def before_training(run: Run) -> None:
    _forget_int8_copies(run)


@hookimpl
@contextmanager
def wrap_step(run: Run) -> Iterator[None]:
    """Drop the int8 copies before the update. New ones serve both evaluation and the next step."""
    try:
        yield
    finally:
        _forget_int8_copies(run)


@hookimpl
def save_state(run: Run) -> dict[str, Any]:
    return run.state("int8")["calibration"]


@hookimpl
def report(run: Run) -> dict[str, Any]:
    summary = run.state("int8")["summary"]
    if not (layers := _trained_layers(run)):
        return summary
    done: Counter[str] = sum((layer.multiply_adds for layer in layers), Counter())
    return summary | {
        "times_quantised": max(layer.times_quantised for layer in layers),
        "float_multiply_adds": done["float"],
        "baseline": summary["baseline"] | {"float_multiply_adds": done.total()},
    }


@hookimpl
def check_device(device: torch.device) -> list[Check]:
    from isotrain_plugins.int8.checks import check_back_end

    return check_back_end(device)


def _trained_layers(run: Run) -> list[Any]:
    from isotrain_plugins.int8.layers import TrainedLinear

    if run.config.plugins.int8.mode == "frozen":
        return []
    return [layer for layer in run.model.modules() if isinstance(layer, TrainedLinear)]


def _forget_int8_copies(run: Run) -> None:
    for layer in _trained_layers(run):
        layer.forget()
