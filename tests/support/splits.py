"""Tiny models with awkward sizes, and runs of them in a split layout."""

import functools

from transformers import AutoConfig

import isotrain
from isotrain.config.sections.model import ModelConfig
from isotrain.model.description import ModelDescription
from isotrain.model.skeleton import build_skeleton
from support.reference import Meaning, plain_loop
from support.tiny import VOCABULARY, make_rows, save_model, save_rows

reference = functools.cache(plain_loop)

# No degree divides the vocabulary of 97, the width of 71, or a row of 33 features of odd length.
_ODD = {"num_hidden_layers": 3, "hidden_size": 33, "intermediate_size": 71}
_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 6, "hidden_size": 30}
_MODELS = {
    "untied": ("llama", _ODD | _HEADS | {"attention_bias": True, "mlp_bias": True}),
    "tied": ("llama", {"num_hidden_layers": 3, "tie_word_embeddings": True}),
    "mistral": ("mistral", _ODD | {"sliding_window": 5}),
    "qwen2": ("qwen2", _ODD),
    "qwen3": ("qwen3", _ODD | {"tie_word_embeddings": True}),
    "gemma2": ("gemma2", {"num_hidden_layers": 3, "sliding_window": 5}),
    "gpt2": ("gpt2", {"n_layer": 3}),
    "gpt_neox": ("gpt_neox", {"num_hidden_layers": 3}),
}
_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 72,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
_OWN_NAMES = ("t5", "gpt2", "bloom", "opt", "gpt_neox")  # these keep their default sizes


def meanings_in(folder):
    """A function from a model's name to its run: SGD, which hides no wrong scale, with clipping."""
    # 16 rows in batches of 7 end the epoch with 2, which leaves some ranks only fillers.
    data = save_rows(folder / "rows.jsonl", make_rows(16))

    @functools.cache
    def meaning(name):
        family, sizes = _MODELS[name]
        model = save_model(folder / name, family, **sizes)
        return Meaning(model, data, optimizer="sgd", lr=0.5)

    return meaning


def layout(pipeline=1, tensor=1, data=1, **parallel):
    degrees = {"pipeline": pipeline, "tensor": tensor, **parallel}
    return [
        f"cluster.devices={pipeline * tensor * data}",
        *(f"parallel.{key}={str(value).lower()}" for key, value in degrees.items()),
    ]


def train(meaning, folder, *overrides):
    return isotrain.train(
        [*meaning.overrides(), f"run.dir={folder}", "run.tensorboard=false", *overrides]
    )


def skeleton(family, **sizes):
    """A small model without weights, and its description."""
    ids = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    shape = {} if family in _OWN_NAMES else _LLAMA
    config = AutoConfig.for_model(family, **ids | shape | sizes)
    description = ModelDescription(ModelConfig(pretrained=False), config, None)
    return build_skeleton(description), description
