"""Plain arithmetic for the operators that CUDA has and the CPU lacks."""

import os
from functools import partial
from itertools import pairwise

import torch

_LIBRARY = torch.library.Library("aten", "IMPL")


def install():
    for name, function in (("forward", _flash_forward), ("backward", _flash_backward)):
        schema = getattr(torch.ops.aten, f"_flash_attention_{name}").default._schema
        names = [argument.name for argument in schema.arguments]
        _LIBRARY.impl(f"_flash_attention_{name}", partial(_by_name, function, names), "CPU")
    torch.histc = partial(_histogram, torch.histc)


def _by_name(function, names, *args, **options):
    return function(**dict(zip(names, args, strict=False)), **options)


def _examples(query, key, value, cum_seq_q, max_q, scale=None, **options):
    """Each example's place, its tensors as [heads, tokens, width], its scale and its weights."""
    if query.dtype == torch.float32 and not os.environ.get("SOFT_CUDA_FP32_FLASH"):
        raise RuntimeError("FlashAttention only supports fp16 and bf16")
    starts = cum_seq_q.tolist()
    assert cum_seq_q.dtype == torch.int32 and (starts[0], starts[-1]) == (0, len(query))
    assert max_q == cum_seq_q.diff().max() and options["window_size_right"] == 0
    scale, left = scale or query.shape[-1] ** -0.5, options["window_size_left"]
    for own in (slice(start, stop) for start, stop in pairwise(starts)):
        q, k, v = (
            tensor[own].float().repeat_interleave(query.shape[1] // tensor.shape[1], 1)
            for tensor in (query, key, value)
        )
        q, k, v = (tensor.transpose(0, 1) for tensor in (q, k, v))
        seen = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).tril()
        seen = seen if left < 0 else seen.triu(-left)
        yield own, q, k, v, scale, (scale * q @ k.mT).masked_fill(~seen, -torch.inf).softmax(-1)


def _flash_forward(query, **rest):
    output = torch.empty_like(query)
    for own, _, _, v, _, weights in _examples(query, **rest):
        output[own] = (weights @ v).transpose(0, 1)
    return output, torch.zeros(query.shape[1], len(query)), *(torch.zeros(2) for _ in range(3))


def _flash_backward(grad_out, query, key, value, **rest):
    results = [torch.empty_like(tensor) for tensor in (query, key, value)]
    for own, q, k, v, scale, weights in _examples(query, key, value, **rest):
        given = grad_out[own].float().transpose(0, 1)
        grad_weights = given @ v.mT
        centred = grad_weights - (weights * grad_weights).sum(-1, keepdim=True)
        grad_scores = scale * weights * centred
        gradients = grad_scores @ k, grad_scores.mT @ q, weights.mT @ given
        for result, gradient in zip(results, gradients, strict=True):
            result[own] = gradient.unflatten(0, (result.shape[1], -1)).sum(1).transpose(0, 1)
    return tuple(results)


def _histogram(of_floats, values, *args, **options):
    if values.is_cuda and not values.is_floating_point():
        return of_floats(values.float(), *args, **options).to(values.dtype)
    return of_floats(values, *args, **options)
