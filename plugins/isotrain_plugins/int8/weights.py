"""A weight matrix in int8, and the two products that it serves."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from isotrain import LayerShare
from isotrain_plugins.int8.backends.base import Backend, Product, pad, padded


@dataclass(frozen=True)
class Int8Weight:
    inputs: int
    outputs: int
    values: Tensor  # int8 [outputs, inputs], both padded; zero in the outlier columns
    scales: Tensor  # [outputs], padded
    columns: Tensor | None  # the outlier columns
    kept: Tensor | None  # their weights in fp32: [columns, outputs padded]
    mask: Tensor | None  # [inputs]: 0 in the outlier columns, 1 elsewhere
    transposed: Tensor | None = None  # a copy of `values.T`, for the backward pass
    # Set for a tensor-parallel shard. All scales are then those of the whole layer.
    share: LayerShare | None = None

    @classmethod
    def of(
        cls, weight: Tensor, columns: list[int], backend: Backend, scales: Tensor | None = None
    ) -> "Int8Weight":
        """Quantise [outputs, inputs], with a scale per output."""
        weight = _readable(weight)
        outputs, inputs = weight.shape
        indices = kept = None
        if columns:
            indices = torch.tensor(columns, dtype=torch.int64, device=weight.device)
            kept = pad(weight[:, indices].T.float()).contiguous()
        mask = _column_mask(columns, weight)
        values, scales = backend.quantise(weight, mask, scales)
        return cls(inputs, outputs, pad(values, 0), pad(scales), indices, kept, mask)

    @classmethod
    def of_whole(
        cls, whole: Tensor, columns: list[int], backend: Backend, share: LayerShare | None
    ) -> "Int8Weight":
        """This rank's part of the layer, from all of its weights."""
        if share is None:
            return cls.of(whole, columns, backend)
        if share.of == "outputs":
            part = cls.of(whole[share.start : share.stop], columns, backend)
        else:
            scales = backend.scales(_readable(whole), _column_mask(columns, whole))
            start, stop = share.start, share.stop
            local_columns = [column - start for column in columns if start <= column < stop]
            part = cls.of(whole[:, start:stop], local_columns, backend, scales)
        return dataclasses.replace(part, share=share)

    @classmethod
    def of_part(cls, part: Tensor, backend: Backend, share: LayerShare | None) -> "Int8Weight":
        """From this rank's shard, without outliers. Every tensor-parallel rank must call it."""
        scales = None
        if share and share.of == "inputs":
            scales = share.largest(backend.scales(_readable(part)))
        return dataclasses.replace(cls.of(part, [], backend, scales), share=share)

    def with_transposed_copy(self) -> "Int8Weight":
        return dataclasses.replace(self, transposed=self.values.T.contiguous())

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
        return _multiply(x, product, backend, self._sharing("inputs"))

    def backward(self, gradient: Tensor, backend: Backend) -> Tensor:
        """`gradient @ weight`. The scales go into the gradient, so the same integers serve."""
        product = Product(self.values, self.inputs, True, self.scales[: self.outputs])
        if self.transposed is not None:
            product = product._replace(weights=self.transposed, transposed=False)
        result = _multiply(gradient, product, backend, self._sharing("outputs"))
        if self.columns is not None and self.kept is not None:
            # Narrow floats are slow on most CPUs, and fp32 is on GPUs.
            dtype = gradient.dtype if gradient.is_cuda else torch.float32
            exact = gradient.to(dtype) @ self.kept[:, : self.outputs].T.to(dtype)
            result.index_copy_(-1, self.columns, exact.to(result.dtype))
        return result

    def _sharing(self, features: str) -> LayerShare | None:
        return self.share if self.share and self.share.of == features else None

    def _check(self, tensor: Tensor, width: int) -> None:
        """The kernels take bare addresses, and would read past a wrong tensor's end."""
        if tensor.shape[-1] != width or tensor.device != self.values.device:
            raise RuntimeError(
                f"an int8 layer on {self.values.device} expected a last dimension of {width}, "
                f"but got shape {tuple(tensor.shape)} on {tensor.device}"
            )


def held_bytes(outputs: int, inputs: int, outliers: int, two_copies: bool = False) -> int:
    """`Int8Weight.nbytes`, from the shape alone."""
    values = padded(inputs) * (2 if two_copies else 1)
    mask = 4 * inputs if outliers else 0
    return padded(outputs) * (values + 4 + 4 * outliers) + 8 * outliers + mask


def _readable(weight: Tensor) -> Tensor:
    weight = weight.detach().contiguous()
    return weight.float() if weight.dtype == torch.float64 else weight


def _column_mask(columns: list[int], weight: Tensor) -> Tensor | None:
    if not columns:
        return None
    mask = weight.new_ones(weight.shape[1], dtype=torch.float32)
    mask[columns] = 0
    return mask


def _multiply(x: Tensor, product: Product, backend: Backend, share: LayerShare | None) -> Tensor:
    """With a `share`, other ranks hold the rest of each row of `x`."""
    if x.dtype == torch.float64:
        return _multiply(x.float(), product, backend, share).double()
    shape = (*x.shape[:-1], product.outputs)
    if x.numel() == 0:
        return x.new_zeros(shape)
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    if share:
        scales = share.largest(backend.scales(rows, product.input_factors))
        product = product._replace(row_scales=scales)
    return backend.multiply(rows, product).view(shape)
