"""Calibration and replacement, in this process, on a model without weights."""

import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

from isotrain.compose.compose import compose
from isotrain.model.description import describe
from isotrain.runtime.build import transformed_skeleton
from isotrain.runtime.plugin_manager import Plugins
from isotrain.runtime.run import Run
from isotrain_plugins.int8 import Options
from isotrain_plugins.int8.backends.choice import choose
from isotrain_plugins.int8.convert import Converter
from isotrain_plugins.int8.layers import FrozenLinear

CPU = torch.device("cpu")


def new_run(*settings, purpose="use"):
    config = compose(["recipe=tiny", "plugins.int8.enabled=true", *settings])
    notes = []
    run = Run(config, None, lambda: describe(config.model), purpose=purpose, note=notes.append)
    return run, notes


def convert(run):
    run.plugins = Plugins(run.config, ["int8"])
    transformed_skeleton(run)
    return run.state("int8").get("summary")


def test_the_float_model_is_never_whole():
    run, _ = new_run()
    alive, most, read = weakref.WeakSet(), 0, run.initial_value

    def watched(parameter):
        nonlocal most
        alive.add((value := read(parameter)).untyped_storage())
        most = max(most, len(alive))
        return value

    run.initial_value = watched
    assert convert(run)["converted"] >= 14
    Plugins(run.config, ["int8"]).hook.weights_loaded(model=run.model, run=run)
    assert 1 <= most <= 2
    assert all(parameter.is_meta for parameter in run.model.parameters())
    assert type(run.model.get_output_embeddings()) is nn.Linear


def test_max_error_and_patterns_leave_layers_in_float():
    patterns = ("plugins.int8.targets=[mlp.*,q_proj]", "plugins.int8.skip=[layers.0.*]")
    layers = convert(new_run(*patterns)[0])["layers"]
    errors = {name: layer["error"] for name, layer in layers.items()}
    assert "model.layers.1.self_attn.q_proj" in errors
    assert not [name for name in errors if "layers.0" in name or "k_proj" in name]

    worst, second = sorted(errors, key=errors.get, reverse=True)[:2]
    run, notes = new_run(
        *patterns, f"plugins.int8.max_error={(errors[worst] + errors[second]) / 2}"
    )
    assert convert(run)["layers"][worst]["backend"] == "float"
    assert type(run.model.get_submodule(worst)) is nn.Linear
    assert type(run.model.get_submodule(second)) is FrozenLinear
    assert f"int8: {worst} stays in floating point: its error is above max_error." in notes


def test_a_missing_compiler_is_noted(monkeypatch, tmp_path):
    if not torch.cpu.get_capabilities().get("avx2"):
        pytest.skip("needs AVX2")
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-c++")
    run, notes = new_run()
    assert convert(run)["passed_over"]
    assert "no C++ compiler was found" in notes[0]


def test_a_plan_counts_the_bytes_that_a_run_holds():
    planned, _ = new_run(purpose="plan")
    convert(planned)
    held = sum(buffer.nbytes for buffer in planned.model.buffers() if buffer.is_meta)
    assert held == convert(new_run()[0])["bytes"]


def test_layers_that_are_not_simply_called_stay_in_float():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.called, self.read, self.unused = (nn.Linear(8, 8) for _ in range(3))

        def forward(self, x):
            return self.read(self.called(x.to(self.called.weight.device))) @ self.read.weight.T

    with torch.device("meta"):
        model = Odd()
    layers = dict(model.named_children())
    converter = Converter(Options(), choose(CPU), lambda p: torch.randn(p.shape), CPU)
    findings = converter.survey(model, layers, {"x": torch.randn(4, 8)})
    described = converter.replace(model, layers, findings)
    assert [type(layer) for layer in model.children()] == [FrozenLinear, nn.Linear, nn.Linear]
    assert "directly" in described["read"]["reason"]
    assert "never reach" in described["unused"]["reason"]
    assert model.training


@pytest.mark.slow
def test_the_plugin_loads_without_torch_or_bitsandbytes_triton_layers():
    code = (
        "import sys, isotrain_plugins.int8, isotrain_plugins.lora, isotrain_plugins.nf4\n"
        "assert 'torch' not in sys.modules\n"
        "import isotrain_plugins.int8.backends.choice\n"
        "assert 'bitsandbytes' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
