"""Adds a tied embedding's few gradient rows to the output layer's gradient, in place.

PyTorch would first spread them over zeros of the whole table's size.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from isotrain_plugins.fused_layers.parts import only_watches


def share_gradient(model: Any) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if type(embedding) is not nn.Embedding or "forward" in vars(embedding):
        return
    if embedding.max_norm or embedding.scale_grad_by_freq or embedding.sparse:
        return

    def forward(embedding: nn.Embedding, input: Tensor) -> Tensor:
        table = embedding.weight
        tied = table is getattr(head, "weight", None) and table.requires_grad
        # A hook on the gradient would run before the rows are in it.
        if tied and all(map(only_watches, (table._backward_hooks or {}).values())):
            return _Lookup.apply(input, table, embedding.padding_idx)
        return nn.Embedding.forward(embedding, input)

    embedding.forward = MethodType(forward, embedding)  # type: ignore[method-assign]


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, padding: int | None) -> Tensor:
        ctx.ids, ctx.table, ctx.padding = ids.flatten(), table, padding
        return nn.functional.embedding(ids, table)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ids, table, rows = ctx.ids, ctx.table, gradient.reshape(len(ctx.ids), -1)
        if ctx.padding is not None:
            rows = rows.masked_fill((ids == ctx.padding)[:, None], 0)

        # Autograd calls this hook once, with the sum over all uses of the table.
        def add_rows(total: Tensor) -> Tensor:
            hook.remove()
            return total.contiguous().index_add_(0, ids, rows)

        hook = table.register_hook(add_rows)
        return None, rows.new_zeros(()).expand_as(table), None
