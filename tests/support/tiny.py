"""Tiny models and rows of token ids, written as a user's files."""

import json
import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

VOCABULARY = 97

_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
_SIZES = {
    "gpt2": {
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 128,
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "attn_pdrop": 0.0,
    },
    "gpt_neox": {
        "hidden_size": 32,
        "intermediate_size": 72,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    },
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "t5": {
        "d_model": 32,
        "d_ff": 72,
        "d_kv": 8,
        "num_layers": 2,
        "num_heads": 4,
        "dropout_rate": 0.0,
        "decoder_start_token_id": 0,
    },
}


def save_model(folder, model_type="llama", **settings):
    """A random 2-layer model without dropout or tokenizer. Returns the folder."""
    ids = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(model_type, **ids | _SIZES.get(model_type, _LLAMA) | settings)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    torch.manual_seed(0)
    auto.from_config(config).save_pretrained(folder)
    return folder


def make_rows(count, seed=0, shortest=4, longest=24):
    """Rows of unequal length, each with an unlabelled prefix of its own length."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        ids = [rng.randrange(3, VOCABULARY)]
        for _ in range(rng.randint(shortest, longest) - 1):
            ids.append(3 + (ids[-1] + rng.randrange(4)) % (VOCABULARY - 3))
        unlabelled = rng.randrange(len(ids) - 1)
        rows.append({"input_ids": ids, "labels": [-100] * unlabelled + ids[unlabelled:]})
    return rows


def save_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
