"""The output layer's matrix products for one chunk of positions at a time."""

import torch
from torch import Tensor

from isotrain.runtime.hooks import MatrixProduct
from isotrain.support.devices import kernel_device, traced_device

_TILE_ELEMENTS = 2**20
_MOST_TRACED_TILES = 8


def torch_product(left: Tensor, right: Tensor, addend: Tensor | None, out: Tensor) -> Tensor:
    if addend is None:
        return torch.mm(left, right, out=out)
    return torch.addmm(addend, left, right, out=out)


class Products:
    """Every chunk reuses the same buffers, since new buffers this large would be paged in anew."""

    def __init__(self, weight: Tensor, rows: int, multiply: MatrixProduct) -> None:
        self._weight, self._multiply = weight, multiply
        self._wide = weight.new_empty(rows, len(weight), dtype=torch.float32)
        in_fp32 = weight.dtype == torch.float32
        self._narrow = None if in_fp32 else weight.new_empty(rows, len(weight))

    def scores(self, states: Tensor) -> Tensor:
        """`states @ weight.T` in fp32, valid until the next call."""
        wide = self._wide[: len(states)]
        if self._narrow is None:
            return self._multiply(states, self._weight.T, None, wide)
        return wide.copy_(self._multiply(states, self._weight.T, None, self._narrow[: len(states)]))

    def gradient_buffer(self, scores: Tensor) -> Tensor:
        """Where the scores' gradient can be written so that `gradients` need not convert it."""
        return scores if self._narrow is None else self._narrow[: len(scores)]

    def gradients(
        self,
        grad_scores: Tensor,
        states: Tensor,
        grad_states: Tensor | None,
        grad_weight: Tensor | None,
        first: bool,
    ) -> None:
        """Write `grad_states`, and add to `grad_weight`, which the `first` chunk overwrites."""
        if grad_scores.dtype != self._weight.dtype:
            grad_scores = self.gradient_buffer(grad_scores).copy_(grad_scores)
        if grad_states is not None:
            self._multiply(grad_scores, self._weight, None, grad_states)
        if grad_weight is not None:
            self._multiply(grad_scores.T, states, None if first else grad_weight, grad_weight)


class WidenedProducts:
    """`Products` in fp32, a tile of the vocabulary at a time, for CPUs that emulate 16 bits."""

    def __init__(self, weight: Tensor, rows: int) -> None:
        self._weight = weight
        self._wide = weight.new_empty(rows, len(weight), dtype=torch.float32)
        size = max(1, _TILE_ELEMENTS // weight.shape[1])
        self._tiles = [slice(start, start + size) for start in range(0, len(weight), size)]

    def scores(self, states: Tensor) -> Tensor:
        wide, states = self._wide[: len(states)], states.float()
        for tile in self._tiles:
            wide[:, tile] = states @ self._weight[tile].float().T
        return wide

    def gradient_buffer(self, scores: Tensor) -> Tensor:
        return scores

    def gradients(
        self,
        grad_scores: Tensor,
        states: Tensor,
        grad_states: Tensor | None,
        grad_weight: Tensor | None,
        first: bool,
    ) -> None:
        states = states.float()
        total = torch.zeros_like(states)
        for tile in self._tiles:
            if grad_states is not None:
                total.addmm_(grad_scores[:, tile], self._weight[tile].float())
            if grad_weight is not None:
                product = grad_scores[:, tile].T @ states
                grad_weight[tile] = product if first else product.add_(grad_weight[tile])
        if grad_states is not None:
            grad_states.copy_(total)


def products_for(
    weight: Tensor, rows: int, multiply: MatrixProduct | None
) -> Products | WidenedProducts:
    # `plan` traces a large layer whole, because its tiles take many operators and little memory.
    traced_whole = traced_device.get() and weight.numel() > _MOST_TRACED_TILES * _TILE_ELEMENTS
    if emulated(weight) and not traced_whole:
        return WidenedProducts(weight, rows)
    in_fp32 = weight.dtype == torch.float32
    return Products(weight, rows, multiply if multiply and in_fp32 else torch_product)


def emulated(weight: Tensor) -> bool:
    if kernel_device(weight.device) != "cpu" or weight.dtype == torch.float32:
        return False
    return not (weight.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())
