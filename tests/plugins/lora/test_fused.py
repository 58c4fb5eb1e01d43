"""The fused adapter computes what PEFT's own layer does, and gives way where it must."""

import copy

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers.pytorch_utils import Conv1D

from isotrain_plugins.lora.adapters import ADAPTER
from isotrain_plugins.lora.fused import fuse


def layers(base, dropout=0.0):
    """PEFT's layer around this base, and a fused copy of it."""
    config = peft.LoraConfig(
        r=3,
        lora_alpha=5,
        lora_dropout=dropout,
        target_modules=["0"],
        init_lora_weights=False,
        fan_in_fan_out=isinstance(base, Conv1D),
    )
    (stock,) = peft.inject_adapter_in_model(config, nn.Sequential(base))
    fuse(fused := copy.deepcopy(stock))
    return stock, fused


def results(layer, x):
    """The input has a second use, whose gradient the adapter must leave alone."""
    torch.manual_seed(0)
    x = x.detach().requires_grad_(x.requires_grad)
    output = layer(x).relu_() + x.sum(-1, keepdim=True)
    trained = [tensor for tensor in (x, *layer.parameters()) if tensor.requires_grad]
    return output, *torch.autograd.grad(output.sin().sum(), trained)


@settings(max_examples=40)
@given(
    st.sampled_from(
        [lambda: nn.Linear(6, 4), lambda: nn.Linear(6, 4, False), lambda: Conv1D(4, 6)]
    ),
    st.sampled_from([(6,), (5, 6), (2, 5, 6), (2, 1, 3, 6)]),
    st.sampled_from([0.0, 0.3]),
    st.booleans(),
)
def test_outputs_and_gradients_are_pefts(base, shape, dropout, input_trains):
    stock, fused = layers(base(), dropout)
    x = torch.randn(shape, requires_grad=input_trains)
    torch.testing.assert_close(results(fused, x), results(stock, x))
    with torch.no_grad():
        torch.testing.assert_close(fused.eval()(x), stock.eval()(x))


@pytest.mark.parametrize("part", ["base_layer", f"lora_A.{ADAPTER}", f"lora_B.{ADAPTER}"])
def test_a_third_partys_hook_sees_what_it_would_see_in_peft(part):
    seen, x = [], torch.randn(5, 6, requires_grad=True)
    for layer in layers(nn.Linear(6, 4)):
        layer.get_submodule(part).register_forward_hook(lambda *call: seen.append(call[2]))
        layer(x)
    torch.testing.assert_close(*seen)


def test_an_adapter_that_is_switched_off_adds_nothing():
    _, fused = layers(nn.Linear(6, 4))
    fused.enable_adapters(False)
    assert torch.equal(fused(x := torch.randn(5, 6)), fused.base_layer(x))
