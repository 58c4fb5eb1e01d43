"""A weight matrix in int8, and the two products that it serves."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from isotrain_plugins.int8.backends.base import Backend, Product, pad


@dataclass(frozen=True)
class Int8Weight:
    inputs: int
    outputs: int
    values: Tensor  # int8 [outputs, inputs], both padded; zero in the outlier columns
    scales: Tensor  # [outputs], padded
    columns: Tensor | None  # the outlier columns
    kept: Tensor | None  # their weights in fp32: [columns, outputs padded]
    mask: Tensor | None  # [inputs]: 0 in the outlier columns, 1 elsewhere

    @classmethod
    def of(cls, weight: Tensor, columns: list[int], backend: Backend) -> "Int8Weight":
        """Quantise [outputs, inputs], with a scale per output."""
        weight = weight.detach().contiguous()
        if weight.dtype == torch.float64:
            weight = weight.float()
        outputs, inputs = weight.shape
        indices = kept = mask = None
        if columns:
            indices = torch.tensor(columns, dtype=torch.int64, device=weight.device)
            kept = pad(weight[:, indices].T.float()).contiguous()
            mask = weight.new_ones(inputs, dtype=torch.float32).index_fill_(0, indices, 0)
        values, scales = backend.quantise(weight, mask)
        return cls(inputs, outputs, pad(values, 0), pad(scales), indices, kept, mask)

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def to(self, device: torch.device) -> "Int8Weight":
        moved: dict = {name: tensor.to(device) for name, tensor in self._tensors().items()}
        return dataclasses.replace(self, **moved)

    def forward(self, x: Tensor, bias: Tensor | None, backend: Backend) -> Tensor:
        """`x @ weight.T + bias`."""
        if bias is not None:
            self._check(bias, self.outputs)
            bias = pad(bias.detach().float()).contiguous()
        self._check(x, self.inputs)
        product = Product(
            self.values, self.outputs, False, self.mask, self.scales, bias, self.columns, self.kept
        )
        return _multiply(x, product, backend)

    def backward(self, gradient: Tensor, backend: Backend) -> Tensor:
        """`gradient @ weight`. The scales go into the gradient, so the same integers serve."""
        product = Product(self.values, self.inputs, True, self.scales[: self.outputs])
        result = _multiply(gradient, product, backend)
        if self.columns is not None and self.kept is not None:
            # Narrow floats are slow on most CPUs, and fp32 is on GPUs.
            dtype = gradient.dtype if gradient.is_cuda else torch.float32
            exact = gradient.to(dtype) @ self.kept[:, : self.outputs].T.to(dtype)
            result.index_copy_(-1, self.columns, exact.to(result.dtype))
        return result

    def _check(self, tensor: Tensor, width: int) -> None:
        """The kernels take bare addresses, and would read past a wrong tensor's end."""
        if tensor.shape[-1] != width or tensor.device != self.values.device:
            raise RuntimeError(
                f"an int8 layer on {self.values.device} expected a last dimension of {width}, "
                f"but got shape {tuple(tensor.shape)} on {tensor.device}"
            )


def _multiply(x: Tensor, product: Product, backend: Backend) -> Tensor:
    if x.dtype == torch.float64:
        return _multiply(x.float(), product, backend).double()
    shape = (*x.shape[:-1], product.outputs)
    if x.numel() == 0:
        return x.new_zeros(shape)
    return backend.multiply(x.reshape(-1, x.shape[-1]).contiguous(), product).view(shape)
