"""Run by test_liger.py in a process of its own: the interpreter is chosen as Triton loads."""

import json

import torch
from transformers import LlamaConfig, LlamaModel

from isotrain_plugins.liger.fusing import fuse
from isotrain_plugins.liger.kernels import liger_kernels
from isotrain_plugins.liger.planning import STAND_INS


def kept_bytes(kernels):
    sizes = {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 8}
    model, kept = LlamaModel(LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=8)), []
    if kernels:
        fuse(model, kernels)
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        model(torch.zeros(1, 12, dtype=torch.long), use_cache=False)
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in kept}
    for parameter in model.parameters():
        storages.pop(parameter.data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


print(json.dumps([kept_bytes(kernels) for kernels in (liger_kernels(), STAND_INS, None)]))
