"""One layer's forward and backward pass, in transformers' code and in plugins.fused_layers.

    python benchmarks/fused_layers.py

The three take turns, and a ratio is the median over the turns.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

from isotrain_plugins.fused_layers.kernels import Kernels, library
from isotrain_plugins.fused_layers.layer import Fuser
from isotrain_plugins.fused_layers.meter import kept_bytes_per_token

# Width, the MLP's width, heads and key heads.
LAYERS = {
    "shakespeare": (128, 352, 4, 4),
    "SmolLM2-135M": (576, 1536, 9, 3),
    "Llama 3.2 1B": (2048, 8192, 32, 8),
}
CASES = [
    ("shakespeare", 12, 64),
    ("SmolLM2-135M", 1, 64),
    ("SmolLM2-135M", 1, 512),
    ("SmolLM2-135M", 1, 4096),
    ("Llama 3.2 1B", 1, 512),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=15, help="for each row of the table")
    seconds = parser.parse_args().seconds
    print("| layer | rows x tokens | stock, ms | `matmul=torch` | `matmul=own` | activations |")
    print("|---" * 6 + "|")
    for name, rows, length in CASES:
        print(f"| {name} | {rows} x {length:,} | {compare(name, rows, length, seconds)} |")


def compare(name: str, rows: int, length: int, seconds: float) -> str:
    keys = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    config = LlamaConfig(**dict(zip(keys, LAYERS[name], strict=True)), attn_implementation="sdpa")
    layer = LlamaDecoderLayer(config, 0)
    hidden = torch.randn(rows, length, config.hidden_size, requires_grad=True)
    angles = LlamaRotaryEmbedding(config)(hidden, torch.arange(length)[None])
    fused = [Fuser(Kernels(library(), own), print).forward for own in (False, True)]
    forwards = [LlamaDecoderLayer.forward, *fused]

    def timed(forward: Callable[..., Any]) -> float:
        started = time.perf_counter()
        output = forward(layer, hidden, position_embeddings=angles)
        torch.autograd.grad(output, [hidden, *layer.parameters()], hidden.detach())
        return time.perf_counter() - started

    turns, deadline = [], time.monotonic() + seconds
    while len(turns) < 6 or time.monotonic() < deadline:
        turns.append([timed(forward) for forward in forwards])
    turns = turns[1:]  # the first warms up
    stock = statistics.median(turn[0] for turn in turns)
    speeds = [statistics.median(turn[0] / turn[i] for turn in turns) for i in (1, 2)]
    kept = partial(kept_bytes_per_token, layer)
    share = kept(fused[0]) / kept(forwards[0])
    return f"{1000 * stock:,.0f} | {speeds[0]:.2f} x | {speeds[1]:.2f} x | {share:.0%}"


if __name__ == "__main__":
    main()
