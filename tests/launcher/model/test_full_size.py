"""Real configs shrink for probes and for `verify`. benchmarks/architectures.py tries them all."""

import pytest
from transformers import AutoConfig

from isotrain import Task, UserError
from isotrain.config.sections.model import ModelConfig
from isotrain.model.description import describe
from isotrain.objectives.cross_entropy import Head
from isotrain.preflight.probes.head import proven_head
from isotrain.preflight.probes.row_isolation import keeps_examples_apart, probe_model
from isotrain.testing import check_layouts

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("model_type", "packs"),
    [
        ("gemma3", True),
        ("gemma3n_text", True),
        ("gemma4", True),
        ("deepseek_v3", True),
        ("mistral3", True),
        ("openai-gpt", False),
        ("rwkv", False),
        ("mamba2", False),
        ("qwen3_5", False),
    ],
)
def test_the_probe_of_a_full_size_config_runs(tmp_path, model_type, packs):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    probe = probe_model(describe(ModelConfig(name=str(tmp_path), pretrained=False)))
    assert sum(weight.numel() for weight in probe.parameters() if weight.requires_grad) < 3e6
    assert isinstance(proven_head(probe, Task()), Head)
    assert keeps_examples_apart(probe) == packs


@pytest.mark.parametrize(
    ("model_type", "layout"),
    [
        ("gemma3", "cluster.devices=2 parallel.tensor=2 data.pack=true data.seq_len=128"),
        ("deepseek_v3", "cluster.devices=2 parallel.pipeline=2"),
        ("gemma3n_text", ""),
        ("gemma4_text", "cluster.devices=2 parallel.tensor=2"),
        ("llama4", "plugins.lora.enabled=true"),
        ("mamba2", "plugins.lora.enabled=true"),
    ],
)
def test_verify_matches_on_a_full_size_config(tmp_path, model_type, layout):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    words = (f"model.name={tmp_path}", "model.pretrained=false", "model.tokenizer=bytes")
    assert check_layouts(*words, layouts=[layout]) == {layout: "matches"}


@pytest.mark.parametrize(
    ("model_type", "layout", "reason"),
    [
        ("reformer", "", "does not train on rows of any length"),
        ("inkling2_text", "cluster.devices=2 parallel.pipeline=2", "the gradient of .* changes"),
        ("roformer", "cluster.devices=2 parallel.pipeline=2", "the gradient of .* changes"),
        ("zamba", "cluster.devices=2 parallel.pipeline=2", "^model.* more than one layer"),
    ],
)
def test_a_refusal_gives_the_true_reason(tmp_path, model_type, layout, reason):
    AutoConfig.for_model(model_type, is_decoder=True).save_pretrained(tmp_path)
    words = (f"model.name={tmp_path}", "model.pretrained=false", "model.tokenizer=bytes")
    with pytest.raises(UserError, match=reason):
        check_layouts(*words, layouts=[layout])
