"""Dequantises weights that are stored quantised, with the code of each format's library."""

import json
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from isotrain.model.stored_tensor import StoredTensor
from isotrain.support.errors import UserError

Stored = dict[str, StoredTensor]
Quantisation = dict[str, Any]  # a config's `quantization_config`

_OF_ACTIVATIONS = ("activation_scale", "input_scale", "weight_format")


def quantisation_of(config: dict[str, Any]) -> Quantisation | None:
    """`config` is as in config.json."""
    for part in (config, config.get("text_config") or {}):
        if settings := part.get("quantization_config"):
            # Early bitsandbytes files name no method.
            return {"quant_method": "bitsandbytes"} | settings
    return None


def drop_quantisation(config: Any, name: str) -> None:
    """Remove the config's quantisation, since the model is built and saved in floating point."""
    settings = quantisation_of(config.to_dict())
    if settings and settings["quant_method"] not in _READERS:
        raise UserError(
            f"{name} is stored quantised by {settings['quant_method']}, and Isotrain reads "
            f"{', '.join(_READERS)}. Use its floating-point original."
        )
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)


def in_float(stored: Stored, settings: Quantisation, skeleton: Any) -> Stored:
    """The stored tensors, with a dequantised weight in place of its codes and scales."""
    rest = {key: tensor for key, tensor in stored.items() if not key.endswith(_OF_ACTIVATIONS)}
    # The reader removes from `rest` the tensors that it decodes.
    decoded = _READERS[settings["quant_method"]](rest, settings, skeleton)
    for key, tensor in rest.items():
        if tensor.coded and len(tensor.shape or ()) > 1:
            raise UserError(
                f"{key} is stored in 8 bits, without the scales that {settings['quant_method']} "
                "files have. Use the model's floating-point original."
            )
    return rest | decoded


def _bitsandbytes(rest: Stored, settings: Quantisation, skeleton: Any) -> Stored:
    decoded, states = {}, defaultdict[str, Stored](dict)
    for key in list(rest):
        layer, weight, part = key.rpartition(".weight.")
        if weight:
            states[f"{layer}.weight"][part] = rest.pop(key)
        elif key.endswith(".SCB"):
            codes = rest.pop(name := key.removesuffix("SCB") + "weight")
            decoded[name] = StoredTensor(partial(_from_8_bits, codes, rest.pop(key)), codes.shape)
    for name, state in states.items():
        packed = next(tensor for key, tensor in state.items() if key.startswith("quant_state"))
        shape = tuple(json.loads(packed.read().numpy().tobytes())["shape"])
        decoded[name] = StoredTensor(partial(_from_4_bits, rest.pop(name), state), shape)
    # transformers stores a Conv1D as a linear layer, whose weight is the transpose.
    modules = skeleton.base_model.named_modules()
    conv1d = tuple(f".{name}.weight" for name, module in modules if isinstance(module, Conv1D))
    for key in decoded:
        if f".{key}".endswith(conv1d):
            decoded[key] = _transposed(decoded[key])
    return decoded


def _transposed(stored: StoredTensor) -> StoredTensor:
    return StoredTensor(lambda: stored.read().T.contiguous(), (stored.shape or ())[::-1])


def _from_4_bits(codes: StoredTensor, parts: Stored) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    tensors = {key: part.read() for key, part in parts.items()}
    state = QuantState.from_dict(tensors, torch.device("cpu"))
    # Where a block spans two rows, the AVX-512 kernel may give it the wrong scale.
    shape, state.shape = state.shape, torch.Size([1, state.shape.numel()])
    return dequantize_4bit(codes.read().view(torch.uint8).view(-1, 1), state).view(shape)


def _from_8_bits(codes: StoredTensor, scales: StoredTensor) -> Tensor:
    from bitsandbytes.functional import int8_vectorwise_dequant

    return int8_vectorwise_dequant(codes.read(), scales.read())


def _mxfp4(rest: Stored, settings: Quantisation, skeleton: Any) -> Stored:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def read(blocks: StoredTensor, scales: StoredTensor) -> Tensor:
        # One expert at a time, since the work takes several times the memory of its result.
        pairs = zip(blocks.read().split(1), scales.read().split(1), strict=True)
        return torch.cat([convert_moe_packed_tensors(*pair) for pair in pairs])

    decoded = {}
    for name in [key.removesuffix("_scales") for key in rest if key.endswith("_scales")]:
        blocks, scales = rest.pop(f"{name}_blocks"), rest.pop(f"{name}_scales")
        experts, outputs, groups, pairs = blocks.shape or ()
        shape = (experts, 2 * groups * pairs, outputs)
        decoded[name] = StoredTensor(partial(read, blocks, scales), shape)
    return decoded


def _fp8(rest: Stored, settings: Quantisation, skeleton: Any) -> Stored:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    def read(codes: StoredTensor, scales: StoredTensor) -> Tensor:
        weight = codes.read().float()
        rows, columns = weight.shape[-2:]
        # transformers takes only whole blocks, and some DeepSeek layers end in a partial block.
        high, wide = settings.get("weight_block_size") or (1, 1)
        whole = torch.nn.functional.pad(weight, (0, -columns % wide, 0, -rows % high))
        parts = {"weight": whole, "weight_scale_inv": scales.read()}
        return Fp8Dequantize(None).convert(parts)["weight"][..., :rows, :columns].contiguous()

    decoded = {}
    for name in [key.removesuffix("_scale_inv") for key in rest if key.endswith("_scale_inv")]:
        codes, scales = rest.pop(name), rest.pop(f"{name}_scale_inv")
        decoded[name] = StoredTensor(partial(read, codes, scales), codes.shape)
    return decoded


_READERS = {"bitsandbytes": _bitsandbytes, "mxfp4": _mxfp4, "fp8": _fp8}
