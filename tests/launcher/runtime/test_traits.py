"""Plugins learn of each other through traits, and fast paths give way only where they must."""

import pytest

from isotrain import plugins_with
from isotrain.compose.compose import compose
from isotrain.model.description import describe
from isotrain.model.skeleton import build_skeleton
from isotrain.preflight.facts import active_plugins, model_facts
from support.plugin_packages import refusal

FREEZE = """
@hookimpl
def transform_model(model, run):
    model.get_input_embeddings().requires_grad_(False)
    {}
"""
WATCH = "@hookimpl\ndef transform_batch(batch): ..."


def stood_down(*overrides):
    config = compose(["train.precision=fp32", *overrides])
    description = describe(config.model)
    facts = model_facts(config, description, build_skeleton(description), "cpu")
    reasons = active_plugins(config, facts, [])[1]
    return {name: reasons[name] for name in ("fused_layers", "unpad") if name in reasons}


def test_a_trait_may_follow_from_the_options():
    lora = "plugins.lora.enabled=true"
    assert plugins_with("TRAINS_FEW_PARAMETERS", compose([])) == []
    assert plugins_with("TRAINS_FEW_PARAMETERS", compose([lora])) == ["lora"]
    assert plugins_with("ADDS_DROPOUT", compose([lora])) == []
    assert plugins_with("ADDS_DROPOUT", compose([lora, "plugins.lora.dropout=0.1"])) == ["lora"]


def test_built_in_plugins_heed_a_third_partys_traits(add):
    add("mine", "REPLACES_LINEAR_LAYERS = TRAINS_FEW_PARAMETERS = True")
    on = "plugins.mine.enabled=true"
    assert "and plugins.mine replace the same" in refusal(on, "plugins.nf4.enabled=true")
    training = ("plugins.int8.enabled=true", "plugins.int8.mode=train")
    assert "weights that plugins.mine freezes" in refusal(on, *training)
    assert stood_down(on) == {"fused_layers": "mine has linear layers of its own"}


@pytest.mark.parametrize("code", [FREEZE.format(""), "ALLOWS_FAST_PATHS = True\n" + WATCH])
def test_a_harmless_plugin_leaves_the_fast_paths_on(add, code):
    add("mine", code)
    assert stood_down("plugins.mine.enabled=true") == {}


@pytest.mark.parametrize(
    "code",
    [
        WATCH,
        FREEZE.format("model.model.norm.register_forward_hook(print)"),
        FREEZE.format("model.model.norm.weight.register_hook(print)"),
        FREEZE.format("model.model.norm.variance_epsilon = 0.1"),
        FREEZE.format("model.model.layers[0].mlp = model.model.layers[1].mlp"),
        FREEZE.format("model.config.attention_dropout = 0.5"),
        FREEZE.format("if run.purpose == 'train': model.train()"),
    ],
)
def test_any_other_change_turns_them_off(add, code):
    add("mine", code)
    assert set(stood_down("plugins.mine.enabled=true")) == {"fused_layers", "unpad"}
