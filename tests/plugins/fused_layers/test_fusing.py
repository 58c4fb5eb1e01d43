"""A fused model gives the model's own loss and gradients, whatever else is done to it."""

import copy

import peft
import pytest
import torch
from torch import nn

from isotrain_plugins.fused_layers.applicability import MODEL_TYPES
from isotrain_plugins.fused_layers.embedding import share_gradient
from isotrain_plugins.fused_layers.layer import Fuser
from support.reference import load_model
from support.tiny import save_model

IDS = torch.arange(3 * 11).view(3, 11) * 7 % 23  # with repeats, and the pad's id
PACKED = {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4, 0, 1], [*range(11)], [0] * 11])}


@pytest.fixture
def make(tmp_path, kernels):
    def make(model_type="llama", prepare=lambda model: None, **settings):
        stock = load_model(save_model(tmp_path, model_type, **settings)).train()
        prepare(stock)
        for parameter in stock.parameters():  # or biases would be 0, and norms 1
            parameter.data += 0.1 * torch.randn_like(parameter)
        fused, notes = copy.deepcopy(stock), []
        fuser = Fuser(kernels, notes.append)
        for layer in fused.model.layers:
            fuser.fuse(layer)
        share_gradient(fused)
        return stock, fused, fuser, notes

    return make


def loss_of(model, **inputs):
    return model(input_ids=IDS, labels=IDS, use_cache=False, **inputs).loss


def assert_same(stock, fused, loss=loss_of):
    losses = [loss(model) for model in (fused, stock)]
    torch.testing.assert_close(*losses)
    for value in losses:
        value.backward()
    gradients = [{name: p.grad for name, p in m.named_parameters()} for m in (fused, stock)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=2e-6)


def adapt(targets="all-linear", **options):
    config = peft.LoraConfig(r=3, lora_alpha=7, target_modules=targets, **options)
    return lambda model: peft.inject_adapter_in_model(config, model)


@pytest.mark.slow
@pytest.mark.parametrize("inputs", [{}, PACKED], ids=["plain", "packed"])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        *[(model_type, {}) for model_type in MODEL_TYPES],
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("llama", {"num_key_value_heads": 4, "head_dim": 6, "prepare": adapt()}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
        ("mistral", {"sliding_window": 3}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
        ("qwen3", {"prepare": adapt(["q_proj", "down_proj"], use_rslora=True)}),
        ("qwen3", {"prepare": lambda model: model.model.layers[1].requires_grad_(False)}),
    ],
)
def test_every_pass_is_fused_and_right(make, model_type, settings, inputs):
    stock, fused, fuser, notes = make(model_type, **settings)
    assert_same(stock, fused, lambda model: loss_of(model, **inputs))
    assert (fuser.fused_passes, notes) == (2, [])


def first(model):
    return model.model.layers[0]


def halve(module):
    module.register_forward_hook(lambda module, args, output: output / 2)


def halve_gradient(module):
    module.register_full_backward_hook(lambda module, given, _: (given[0] / 2,))


@pytest.mark.parametrize(
    ("prepare", "change", "reason"),
    [
        (None, lambda layer: halve(layer.mlp.up_proj), "Linear has a hook"),
        (None, lambda layer: halve(layer.input_layernorm), "RMSNorm has a hook"),
        (None, lambda layer: halve(layer.mlp.act_fn), "has a hook"),
        (None, lambda layer: halve_gradient(layer.mlp), "MLP has a hook"),
        (None, lambda layer: setattr(layer.mlp, "forward", torch.tanh), "forward method"),
        (None, lambda layer: setattr(layer.mlp, "act_fn", nn.ReLU()), "not silu"),
        (None, lambda layer: setattr(layer, "input_layernorm", nn.LayerNorm(32)), "LayerNorm is"),
        (None, lambda layer: setattr(layer.self_attn, "o_proj", nn.Tanh()), "not a plain linear"),
        (None, lambda layer: setattr(layer.self_attn, "is_causal", False), "not causal"),
        (adapt(), lambda layer: layer.mlp.up_proj.enable_adapters(False), "switched off"),
        (adapt(), lambda layer: halve(layer.mlp.up_proj.lora_A["default"]), "Linear has a hook"),
    ],
)
def test_a_layer_that_was_changed_since_runs_its_own_code(make, prepare, change, reason):
    stock, fused, fuser, notes = make(prepare=prepare or (lambda model: None))
    for model in (stock, fused):
        change(first(model))
    assert_same(stock, fused)
    assert_same(stock, fused)
    assert fuser.fused_passes == 2 and len(notes) == 1 and reason in notes[0]


@pytest.mark.parametrize(
    ("settings", "inputs", "reason"),
    [
        ({}, {"attention_mask": (IDS % 5 > 0).long()}, "mask has gaps"),
        ({}, {"attention_mask": torch.zeros(3, 1, 11, 11)}, "not a boolean square"),
        ({}, {"is_causal": False}, "is given is_causal"),
        ({"prepare": adapt(use_dora=True)}, {}, "not plain LoRA"),
    ],
)
def test_so_does_a_pass_that_the_kernels_cannot_do(make, settings, inputs, reason):
    stock, fused, fuser, notes = make(**settings)
    assert_same(stock, fused, lambda model: loss_of(model, **inputs))
    assert fuser.fused_passes == 0 and reason in notes[0]


def test_heads_that_do_not_divide_fail_as_they_do_unfused(make):
    for model in make(num_key_value_heads=3)[:2]:
        with pytest.raises(RuntimeError):
            loss_of(model)


def test_generating_uses_the_cache_without_a_remark(make):
    stock, fused, fuser, notes = make()
    texts = [m.generate(IDS[1:, 1:], max_new_tokens=4, do_sample=False) for m in (stock, fused)]
    assert torch.equal(*texts) and fuser.stock_passes and not notes


def test_a_graph_that_is_kept_gives_the_same_gradients_again(make):
    def after_one_pass(model):
        loss = loss_of(model)
        loss.backward(retain_graph=True)
        return loss

    assert_same(*make(tie_word_embeddings=True)[:2], after_one_pass)


@pytest.mark.parametrize(
    "loss",
    [
        lambda model: model.model(input_ids=IDS).last_hidden_state.sin().mean(),
        lambda model: loss_of(model) + model(input_ids=IDS[:1] + 5, use_cache=False).logits.mean(),
    ],
    ids=["without the output layer", "looked up twice"],
)
def test_a_tied_embedding_gets_its_whole_gradient(make, loss):
    stock, fused, *_ = make(tie_word_embeddings=True)
    assert_same(stock, fused, loss)
    assert not fused.lm_head.weight._backward_hooks


def test_a_hook_on_a_tied_embedding_sees_its_whole_gradient(make):
    stock, fused, *_ = make(tie_word_embeddings=True)
    for model in (stock, fused):
        model.lm_head.weight.register_hook(torch.zeros_like)
    assert_same(stock, fused)
