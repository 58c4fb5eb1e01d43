"""Real configs shrink for probes and for `verify`. benchmarks/architectures.py tries them all."""

import pytest
from transformers import AutoConfig

from isotrain.config.sections.model import ModelConfig
from isotrain.models.description import describe
from isotrain.preflight.head import proven_head
from isotrain.preflight.probe import keeps_examples_apart, probe_model
from isotrain.testing import check_layouts
from isotrain.training.cross_entropy import Head


@pytest.mark.parametrize(
    ("model_type", "packs"),
    [
        ("gemma3", True),
        ("gemma3n_text", True),
        ("gemma4", True),
        ("deepseek_v3", True),
        ("mistral3", True),
        ("openai-gpt", False),
        ("mamba2", False),
        ("qwen3_5", False),
    ],
)
def test_the_probe_of_a_full_size_config_runs(tmp_path, model_type, packs):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    probe = probe_model(describe(ModelConfig(name=str(tmp_path), pretrained=False)))
    assert sum(one.numel() for one in probe.parameters() if one.requires_grad) < 3e6
    assert isinstance(proven_head(probe), Head)
    assert keeps_examples_apart(probe) == packs


@pytest.mark.parametrize(
    ("model_type", "layout"),
    [
        ("gemma3", "cluster.devices=2 parallel.tensor=2 data.pack=true data.seq_len=128"),
        ("deepseek_v3", "cluster.devices=2 parallel.pipeline=2"),
        ("llama4", "plugins.lora.enabled=true"),
        ("mamba2", "plugins.lora.enabled=true"),
        ("inkling2_text", "cluster.devices=2 parallel.pipeline=2"),  # a class names its mask
    ],
)
def test_verify_matches_on_a_full_size_config(tmp_path, model_type, layout):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    words = (f"model.name={tmp_path}", "model.pretrained=false", "model.tokenizer=bytes")
    assert check_layouts(*words, layouts=[layout]) == {layout: "matches"}
