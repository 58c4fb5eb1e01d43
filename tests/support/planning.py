"""Models that are only a config, and their plans."""

from transformers import AutoConfig

from isotrain.compose.compose import compose
from isotrain.preflight.plan.planning import make_plan
from isotrain.preflight.plan.report import as_json
from isotrain.preflight.plan.workload import Layout, Workload
from isotrain.runtime.plugin_manager import Plugins

SMALL_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
LLAMA_8B |= {"vocab_size": 128256, "max_position_embeddings": 8192}


def config_only(folder, model_type="llama", **sizes):
    """The overrides for a pretrained model whose weights, tokenizer and data are all missing."""
    ids = {"vocab_size": 300, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    usual = SMALL_LLAMA if model_type not in ("gpt2", "t5") else {}
    AutoConfig.for_model(model_type, **ids | usual | sizes).save_pretrained(folder)
    return [f"model.name={folder}", "data.train=nowhere.txt", "data.seq_len=64"]


def plan_of(overrides, device="cpu", top=0):
    return as_json(make_plan(compose(overrides), device, top=top))


def workload_and_layout(overrides, rows=2):
    config = compose([*overrides, "train.precision=fp32"])
    names = [name for name, section in config.plugins.items() if section.enabled is True]
    return Workload.of_config(config, "cpu"), Layout(config, Plugins(config, names), rows)
