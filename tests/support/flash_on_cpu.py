"""A plugin that gives torch's flash operators plain CPU arithmetic, so that `varlen_attn` runs.

Everything above the two operators is then the code that a GPU runs.
"""

import torch

from isotrain import Mark

MARK = Mark.NEITHER


def _named(operator, function):
    names = [argument.name for argument in operator.default._schema.arguments]
    return lambda *args, **kwargs: function(**dict(zip(names, args, strict=False)), **kwargs)


def _examples(query, key, value, cum_seq_q, max_q, scale=None, **options):
    """Each example's place, its tensors as [heads, tokens, width], its scale and its weights."""
    starts = cum_seq_q.tolist()
    assert cum_seq_q.dtype == torch.int32 and (starts[0], starts[-1]) == (0, len(query))
    assert max_q == cum_seq_q.diff().max() and options["window_size_right"] == 0
    scale, left = scale or query.shape[-1] ** -0.5, options["window_size_left"]
    for own in map(slice, starts, starts[1:]):
        q, k, v = (
            tensor[own]
            .float()
            .repeat_interleave(query.shape[1] // tensor.shape[1], 1)
            .transpose(0, 1)
            for tensor in (query, key, value)
        )
        seen = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).tril()
        seen = seen if left < 0 else seen.triu(-left)
        yield own, q, k, v, scale, (scale * q @ k.mT).masked_fill(~seen, -torch.inf).softmax(-1)


def _forward(query, **rest):
    output = torch.empty_like(query)
    for own, _, _, v, _, weights in _examples(query, **rest):
        output[own] = (weights @ v).transpose(0, 1)
    return output, torch.zeros(query.shape[1], len(query)), *(torch.zeros(2) for _ in range(3))


def _backward(grad_out, query, key, value, **rest):
    results = [torch.empty_like(tensor) for tensor in (query, key, value)]
    for own, q, k, v, scale, weights in _examples(query, key, value, **rest):
        given = grad_out[own].float().transpose(0, 1)
        grad_weights = given @ v.mT
        grad_scores = (
            scale * weights * (grad_weights - (weights * grad_weights).sum(-1, keepdim=True))
        )
        gradients = grad_scores @ k, grad_scores.mT @ q, weights.mT @ given
        for result, gradient in zip(results, gradients, strict=True):
            result[own] = gradient.unflatten(0, (result.shape[1], -1)).sum(1).transpose(0, 1)
    return tuple(results)


if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_flash_attention_forward", "CPU"):
    _LIBRARY = torch.library.Library("aten", "IMPL")
    for _name, _function in (("forward", _forward), ("backward", _backward)):
        _operator = getattr(torch.ops.aten, f"_flash_attention_{_name}")
        _LIBRARY.impl(f"_flash_attention_{_name}", _named(_operator, _function), "CPU")
