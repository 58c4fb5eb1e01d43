"""Compares the kernels with the model's own code, on this processor."""

from functools import partial

import torch
from torch import Tensor, nn

from isotrain import (
    CannotBuild,
    Check,
    check_kernel,
    check_model_change,
    random_inputs,
    transformer_layers,
)
from isotrain_plugins.fused_layers.kernels import Kernels, library, uses_own_matmul
from isotrain_plugins.fused_layers.layer import Fuser

_NAME, _CPU = "fused_layers", torch.device("cpu")


def check_small_copy(probe: nn.Module, matmul: str) -> Check:
    fuser = _fuser(matmul)

    def fuse(model: nn.Module) -> None:
        for layer in transformer_layers(model):
            fuser.fuse(layer)

    return check_model_change(_NAME, probe, fuse, _CPU)


def check_layer() -> Check:
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaDecoderLayer

    try:
        fuser = _fuser("auto")
    except CannotBuild as error:
        return Check.skip(_NAME, str(error))
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8}
    layer = LlamaDecoderLayer(LlamaConfig(**sizes, attn_implementation="sdpa"), 0)
    layer.requires_grad_(False)  # only the fused pass would compute the weights' gradients
    hidden, half = random_inputs([(1, 256, 512), (1, 256, 32)], _CPU, torch.float32)
    angles: Tensor = half.detach().repeat(1, 1, 2)
    given = {"position_embeddings": (angles.cos(), angles.sin())}
    fast, plain = partial(fuser.forward, layer, **given), partial(layer, **given)
    return check_kernel(_NAME, fast, plain, [hidden], timed=True)


def _fuser(matmul: str) -> Fuser:
    return Fuser(Kernels(library(), uses_own_matmul(matmul)), lambda text: None)
