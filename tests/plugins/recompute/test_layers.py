"""Recompute on models in this process: gradients, saved bytes and layer state."""

import functools
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import isotrain
from isotrain_plugins import recompute
from isotrain_plugins.recompute.regions import Recomputer

LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "attention_dropout": 0.1,
}
GPT2 = {"n_embd": 32, "n_layer": 4, "n_head": 4}
MODELS = {
    "llama": ("llama", LLAMA),
    "llama-eager": ("llama", LLAMA | {"attn_implementation": "eager"}),
    "gemma2": ("gemma2", LLAMA | {"attn_implementation": "eager", "sliding_window": 8}),
    "mixtral": ("mixtral", LLAMA | {"output_router_logits": True, "router_jitter_noise": 0.1}),
    "gpt2": ("gpt2", GPT2),
    "gpt2-upcast": (
        "gpt2",
        GPT2 | {"attn_implementation": "eager", "reorder_and_upcast_attn": True},
    ),
    "bloom": ("bloom", {"hidden_size": 32, "n_layer": 4, "n_head": 4, "attention_dropout": 0.1}),
    "t5": ("t5", {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 2, "num_heads": 4}),
    "fused": ("llama", LLAMA | {"attention_dropout": 0.0}),
}


def build(name):
    kind, sizes = MODELS[name]
    config = AutoConfig.for_model(kind, vocab_size=50, pad_token_id=0, **sizes)
    config.decoder_start_token_id = 0
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    torch.manual_seed(0)
    return auto.from_config(config).train()


def run_with(compiled=False, **options):
    space, state = types.SimpleNamespace, {}
    config = space(
        plugins=space(recompute=recompute.Options(**options)),
        train=space(compile=compiled),
    )
    return space(config=config, purpose="train", state=lambda _: state, note=lambda _: None)


def step(model):
    """The loss and gradients, and the bytes of activations that autograd held."""
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    held = {}

    def pack(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            held[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    torch.manual_seed(1)
    ids = torch.randint(1, 50, (2, 96))
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {"loss": loss, "next random": torch.rand(3), **gradients}, sum(held.values())


@pytest.mark.parametrize("scope", ["layer", "attention"])
@pytest.mark.parametrize("name", [name for name in MODELS if name != "fused"])
def test_dropout_is_bit_identical_in_fewer_bytes(name, scope):
    plain, model, run = build(name), build(name), run_with(scope=scope)
    assert recompute.check_model(model, run.config) == []
    recompute.transform_model(model, run)
    for network in (plain, model):
        network.get_input_embeddings().requires_grad_(False)
    (expected, all_bytes), (actual, kept_bytes) = step(plain), step(model)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert kept_bytes < all_bytes * {"layer": 0.15, "attention": 0.7}[scope]

    report = recompute.report(run)
    saved = report["baseline"]["activation_bytes"] - report["activation_bytes"]
    assert saved == pytest.approx(all_bytes - kept_bytes, rel=0.05)
    assert report["measured_on"] == {"layers": 4, "tokens": 192}
    one_piece = scope == "attention" and name in ("bloom", "gpt2-upcast")
    assert ("projections" in report.get("note", "")) == one_piece


@pytest.mark.slow
@pytest.mark.parametrize("scope", ["layer", "attention"])
def test_compiled_layers_are_bit_identical_in_fewer_bytes(monkeypatch, scope):
    # This backend traces and partitions as the default one does, and skips the C++ compiler.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    torch.compiler.reset()
    plain, model = build("llama-eager"), build("llama-eager")
    recompute.transform_model(model, run_with(compiled=True, scope=scope))
    results = []
    for network in (plain, model):
        for layer in isotrain.transformer_layers(network):
            layer.compile()
        results.append(step(network))
    (expected, all_bytes), (actual, kept_bytes) = results
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert kept_bytes < all_bytes * {"layer": 0.15, "attention": 0.7}[scope]


@pytest.mark.parametrize("scope", ["layer", "attention"])
@pytest.mark.parametrize("name", ["fused", "llama-eager"])
def test_packed_examples_stay_apart_in_both_passes(name, scope):
    model = build(name)
    for layer in isotrain.transformer_layers(model):
        layer.self_attn.attention_dropout = 0.0
    recompute.transform_model(model, run_with(scope=scope))
    results = []
    for lengths in ([5, 7], [7]):
        model.zero_grad()
        ids = torch.arange(20 - sum(lengths), 20)[None]
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
        logits = model(input_ids=ids, position_ids=positions, use_cache=False).logits[0, -7:]
        logits.logsumexp(-1).sum().backward()
        results.append([logits, *(parameter.grad for parameter in model.parameters())])
    torch.testing.assert_close(*results)


def test_a_fused_kernel_leaves_nothing_to_save():
    model, run = build("fused"), run_with(scope="attention")
    recompute.transform_model(model, run)
    step(model)
    assert "nothing to save" in recompute.report(run)["note"]


@pytest.mark.slow
@pytest.mark.parametrize("scope", ["layer", "attention"])
@pytest.mark.parametrize(("options", "layers"), [({"every": 3}, [0, 3]), ({"share": 0.5}, [0, 2])])
def test_half_the_layers_save_half_as_much(scope, options, layers):
    saved = []
    for run in (run_with(scope=scope), run_with(scope=scope, **options)):
        model = build("llama")
        recompute.transform_model(model, run)
        saved.append(step(build("llama"))[1] - step(model)[1])
    assert saved[1] == pytest.approx(saved[0] / 2, rel=0.02)
    report = recompute.report(run)
    assert (report["recomputed_layers"], report["second_passes"]) == (layers, 2)


@given(st.integers(1, 200), st.floats(0, 1, exclude_min=True))
def test_a_share_is_met_and_evenly_spread(count, share):
    chosen = recompute.chosen_layers(count, 1, share)
    assert share * count - 1e-5 <= len(chosen) <= share * count + 1
    gaps = [after - before for before, after in zip(chosen, [*chosen[1:], count], strict=True)]
    assert chosen[0] == 0 and 1 <= min(gaps) >= max(gaps) - 1


class Stateful(nn.Module):
    """Each kind of state changes in the forward pass, and changes the result."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("large", torch.ones(2**17))
        self.register_buffer("replaced", torch.ones(()))
        self.scale, self.calls = torch.ones(()), 0

    def forward(self, x):
        self.calls += 1
        self.scale.data.lerp_(x.detach().abs().max(), 0.5)
        self.large.data.add_(1)
        self.replaced = self.replaced * 1.5
        factor = self.scale * self.large[0] * self.replaced * self.calls
        return torch.sin(self.norm(self.linear(x)) * factor).square()


def test_state_changes_once_and_both_passes_see_the_same():
    results = []
    for wrapped in (False, True):
        torch.manual_seed(0)
        layer, recomputer = Stateful(), Recomputer()
        if wrapped:
            recomputer.wrap(layer, recompute=True, measure=False)
        # As in a pipeline, several forward passes come before the first backward pass.
        for loss in [layer(torch.randn(5, 4)).sum() for _ in range(3)]:
            loss.backward()
        results.append([layer.state_dict(), layer.scale, layer.calls, layer.linear.weight.grad])
    assert recomputer.second_passes == 3
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)


def test_a_cache_takes_each_token_once():
    model = build("llama")
    recompute.transform_model(model, run_with())
    ids = torch.arange(1, 8)[None]
    output = model(input_ids=ids, labels=ids, use_cache=True)
    output.loss.backward()
    assert output.cache.get_seq_length() == 7


def test_attention_scope_refuses_a_model_without_attention():
    config = AutoConfig.for_model("mamba", hidden_size=16, num_hidden_layers=1, vocab_size=50)
    model = AutoModelForCausalLM.from_config(config)
    assert recompute.check_model(model, run_with().config) == []
    (message,) = recompute.check_model(model, run_with(scope="attention").config)
    assert "Use scope=layer" in message


def test_every_and_share_together_are_refused():
    options = ["enabled=true", "every=2", "share=0.5"]
    with pytest.raises(isotrain.UserError, match="Set only one"):
        isotrain.train(["recipe=tiny", *(f"plugins.recompute.{option}" for option in options)])
