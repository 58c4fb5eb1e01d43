"""A parameter without a gradient stays as it is, and Adam counts only the steps that it took."""

import pytest
import torch

from isotrain.testing import check_layouts
from support.adapting import tiny_meaning, train, weights_at_start
from support.faults import local_plugin
from support.reference import assert_follows, curve_of, plain_loop

pytestmark = pytest.mark.slow

# The first layer's MLP gets a gradient in the listed steps alone.
SOMETIMES = """
    @hookimpl
    def transform_model(model, run):
        def cut_off(module, inputs, output):
            return output if run.step in {} else output.detach()

        model.model.layers[0].mlp.register_forward_hook(cut_off)
"""
TWO, FP32 = "cluster.devices=2", "train.precision=fp32"


def expected_curve(meaning, used_in):
    steps = []

    def prepare(model):
        def cut_off(module, inputs, output):
            return output if len(steps) in used_in else output.detach()

        model.model.layers[0].mlp.register_forward_hook(cut_off)
        model.lm_head.weight.register_post_accumulate_grad_hook(steps.append)

    return plain_loop(meaning, prepare)


@pytest.fixture
def meaning(tmp_path):
    return tiny_meaning(tmp_path).but(optimizer="adamw", lr=1e-2, steps=5)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ("", f"{TWO} parallel.zero=3"),
        (f"{TWO} parallel.zero=2", f"{TWO} parallel.tensor=2"),
        (f"{TWO} parallel.pipeline=2", f"{TWO} parallel.zero=1"),
        ("train.exact=true", f"train.exact=true {TWO} parallel.zero=2"),
        pytest.param(
            FP32, f"{FP32} parallel.zero=2 parallel.offload=optimizer", marks=pytest.mark.gpu
        ),
    ],
)
def test_adamw_follows_plain_pytorch_across_a_resume(tmp_path, meaning, first, then):
    used_in = (1, 3, 4)
    plugin = local_plugin(tmp_path, "sometimes", SOMETIMES.format(used_in), "MEANING")
    train(meaning.but(steps=3), tmp_path / "run", first, *plugin)
    train(meaning, tmp_path / "run", then, *plugin)
    assert_follows(tmp_path / "run", expected_curve(meaning, used_in))


@pytest.mark.parametrize("optimizer", ["adamw_8bit", "muon", "sgd optimizer.momentum=0.9"])
def test_neither_decay_nor_momentum_moves_it(tmp_path, meaning, optimizer):
    plugin = local_plugin(tmp_path, "once", SOMETIMES.format((0,)), "MEANING")
    settings = (f"optimizer={optimizer} {TWO} parallel.zero=2", *plugin)
    name = "model.layers.0.mlp.up_proj.weight"
    after_one = curve_of(train(meaning.but(steps=1), tmp_path / "run", *settings).dir).weights[name]
    assert not torch.equal(after_one, weights_at_start(meaning)[name])
    assert torch.equal(
        curve_of(train(meaning, tmp_path / "run", *settings).dir).weights[name], after_one
    )


def test_verify_agrees(tmp_path):
    plugin = local_plugin(tmp_path, "sometimes", SOMETIMES.format((1,)), "MEANING")
    layout = f"{TWO} parallel.zero=2"
    assert check_layouts(*plugin, "optimizer.weight_decay=1", layouts=[layout]) == {
        layout: "matches"
    }
