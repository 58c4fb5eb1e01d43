"""Causal attention within boundaries. Tensors are [rows, heads, positions, width]."""

import inspect
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from isotrain.model.attention import backends
from isotrain.model.attention.boundaries import Boundaries
from isotrain.model.dropout.keyed import queries_from

# From queries, keys, values and a mask (None: causal) to [rows, positions, heads, width].
Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]

_GROUPS_KEYS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # not in torch 2.11
_WIDEST_HEAD = 256
_FEWEST_QUERIES = 256  # in a sliding window's block; with fewer, the calls' overhead dominates


def varlen_takes(query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]
    return width == value.shape[-1] and width <= _WIDEST_HEAD and width % 8 == 0


def varlen(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Boundaries, scale: float | None
) -> Tensor:
    """All the examples in one call of a flash kernel, except long examples, if cuDNN is active."""
    query, key, value = (_by_token(tensor).contiguous() for tensor in (query, key, value))
    if backends.active() != backends.CUDNN or boundaries.window:
        return _flash(query, key, value, boundaries, scale).unflatten(0, boundaries.shape)
    groups = boundaries.split_at_long_examples
    sizes, outputs = [sum(group.lengths) for group in groups], []
    parts = [tensor.split(sizes) if len(groups) > 1 else [tensor] for tensor in (query, key, value)]
    for group, q, k, v in zip(groups, *parts, strict=True):
        if group.longest >= backends.LONG:
            outputs.append(backends.with_cudnn(q, k, v, scale))
        else:
            outputs.append(_flash(q, k, v, group, scale))
    joined = torch.cat(outputs) if len(outputs) > 1 else outputs[0].contiguous()
    return joined.unflatten(0, boundaries.shape)


def _flash(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Boundaries, scale: float | None
) -> Tensor:
    options: dict[str, bool] = {}
    if _GROUPS_KEYS and key.shape[1] < query.shape[1]:
        options["enable_gqa"] = True
    else:
        key, value = repeat_kv(query, key, value)
    offsets, longest, window = boundaries.offsets, boundaries.longest, boundaries.window
    output = varlen_attn(
        query,
        key,
        value,
        cu_seq_q=offsets,
        cu_seq_k=offsets,
        max_q=longest,
        max_k=longest,
        scale=scale,
        window_size=(-1 if window is None else window - 1, 0),
        **options,  # type: ignore[arg-type]
    )
    assert isinstance(output, Tensor)
    return output


def by_example(
    attend: Attend, query: Tensor, key: Tensor, value: Tensor, boundaries: Boundaries
) -> Tensor:
    """One call for each example, or for all of them where each has a row to itself."""
    examples = [(query, key, value)]
    if boundaries.packed:
        parts = (_by_token(tensor).split(boundaries.lengths) for tensor in (query, key, value))
        examples = [
            (q.transpose(0, 1)[None], k.transpose(0, 1)[None], v.transpose(0, 1)[None])
            for q, k, v in zip(*parts, strict=True)
        ]
    for number, (earlier, length) in enumerate(boundaries.prefixes):
        if length:
            (q, k, v), (_, shared_k, shared_v) = examples[number], examples[earlier]
            k, v = (
                torch.cat([shared_k[:, :, :length], k], 2),
                torch.cat([shared_v[:, :, :length], v], 2),
            )
            examples[number] = q, k, v
    outputs, first = [], 0
    for example in examples:
        for block in _blocks(*example, boundaries):
            with queries_from(first):
                outputs.append(attend(*block))
            first += block[0].shape[2]
    joined = torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
    return joined.reshape(*boundaries.shape, *joined.shape[2:])


def repeat_kv(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Keys and values for every head, for kernels without grouped-query attention."""
    if (group := query.shape[1] // key.shape[1]) == 1:
        return key, value
    return key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)


def _by_token(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)


def _blocks(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Boundaries
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor | None]]:
    """Under a sliding window, a block of queries needs only its keys and the previous block's."""
    window = boundaries.window
    if query.shape[2] < key.shape[2]:  # The example continues a shared prefix.
        yield query, key, value, boundaries.band(query.shape[2], key.shape[2], query.dtype)
        return
    if window is None or query.shape[2] <= window:
        yield query, key, value, None
        return
    size = max(window, _FEWEST_QUERIES)
    queries, keys, values = (tensor.split(size, 2) for tensor in (query, key, value))
    for number, block in enumerate(queries):
        reach = slice(max(0, number - 1), number + 1)
        seen = torch.cat(keys[reach], 2)
        mask = boundaries.band(block.shape[2], seen.shape[2], block.dtype)
        yield block, seen, torch.cat(values[reach], 2), mask
