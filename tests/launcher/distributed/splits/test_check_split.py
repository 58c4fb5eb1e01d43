"""Splits are proved or refused before launch."""

import pytest
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import isotrain
from isotrain.compose.compose import compose
from isotrain.preflight.probes.splits import check_split
from support.splits import layout, skeleton


def problems(family, sizes=None, *overrides, **split):
    config = compose([*layout(**split), *overrides])
    return check_split(*skeleton(family, **sizes or {}), config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("phi3", {}),  # fused projections, joined after each product
        ("olmo2", {}),  # a norm over all heads
        ("starcoder2", {}),
        ("gemma3_text", {}),
        ("mixtral", {}),  # experts stay whole
    ],
)
def test_other_families_split_every_way(family, sizes):
    assert problems(family, sizes, pipeline=3, tensor=2, sequence=True) == []


def test_a_model_that_cannot_be_split_may_stay_whole():
    assert problems("t5") == []


def test_layers_that_return_tuples_make_stages():
    assert problems("bloom", {"n_layer": 8}, pipeline=2) == []


@pytest.mark.parametrize(
    ("family", "sizes", "split", "message"),
    [
        (
            "llama",
            {"num_attention_heads": 8, "num_key_value_heads": 8},
            {"tensor": 3},
            "parallel.tensor=3 does not divide this model's 8 attention heads. Use 1, 2, 4 or 8.",
        ),
        ("llama", {}, {"tensor": 4}, "2 key-value heads. Use 1 or 2."),
        ("llama", {}, {"pipeline": 5}, "this model has 4. Use at most 4."),
        ("gpt2", {}, {"tensor": 2}, "gpt2 models have none that applies. Use parallel.tensor=1"),
        ("t5", {}, {"pipeline": 2}, "is an encoder-decoder"),
        ("t5", {}, {"tensor": 2}, "is an encoder-decoder"),
        ("opt", {"layerdrop": 0.1}, {"pipeline": 2}, "model.config.layerdrop=0"),
    ],
)
def test_refusals_give_the_reason_and_what_works(family, sizes, split, message):
    (problem,) = problems(family, sizes, **split)
    assert message in problem


def test_state_that_passes_between_deep_layers_is_found(monkeypatch):
    forward, kept = LlamaDecoderLayer.forward, {}

    def with_a_shortcut(layer, hidden, **keywords):
        attention = layer.self_attn
        if attention.layer_idx == 2:
            kept[id(attention.config)] = hidden
        if attention.layer_idx == 5:
            hidden = hidden + kept.get(id(attention.config), 0)
        return forward(layer, hidden, **keywords)

    monkeypatch.setattr(LlamaDecoderLayer, "forward", with_a_shortcut)
    (problem,) = problems("llama", {"num_hidden_layers": 6}, pipeline=2)
    assert "pass on nothing but the hidden state" in problem and "gradient of" in problem


def test_a_wrong_plan_is_found(monkeypatch):
    plan = {**LlamaConfig.base_model_tp_plan, "layers.*.self_attn.k_proj": "colwise_gather_output"}
    monkeypatch.setattr(LlamaConfig, "base_model_tp_plan", plan)
    (problem,) = problems("llama", tensor=2)
    assert "a trial of it failed" in problem


@pytest.mark.parametrize(
    "setting", ["deepspeed.pipeline.pipe_partitioned", "deepspeed.zero_optimization.overlap_comm"]
)
def test_deepspeed_settings_that_break_a_pipeline_are_refused(setting):
    (problem,) = problems("llama", {}, f"{setting}=true", pipeline=2, zero=1)
    assert setting.startswith(problem.split()[0])


@pytest.mark.parametrize(
    ("split", "message"),
    [(layout(pipeline=2, zero=2), "Use parallel.zero=0 or 1"), (layout(tensor=3), "Use 1, 2 or 4")],
)
def test_a_refused_split_starts_no_rank(tmp_path, split, message):
    with pytest.raises(isotrain.UserError, match=message):
        isotrain.train(["recipe=tiny", f"run.dir={tmp_path / 'run'}", *split])
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
