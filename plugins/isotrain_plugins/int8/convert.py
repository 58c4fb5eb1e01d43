"""Surveys a model's layers, then replaces them one at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from isotrain_plugins.int8 import Options
from isotrain_plugins.int8.backends.choice import Choice
from isotrain_plugins.int8.calibration import observe
from isotrain_plugins.int8.layers import FrozenLinear, TrainedLinear
from isotrain_plugins.int8.measure import outlier_columns, outlier_count, relative_error
from isotrain_plugins.int8.selection import shape_of
from isotrain_plugins.int8.weights import held_bytes


@dataclass(frozen=True)
class Finding:
    """What calibration says of one layer. Checkpoints store these fields."""

    error: float = 0.0
    columns: list[int] = field(default_factory=list)
    unfit: str | None = None  # why it cannot be converted at all


@dataclass(frozen=True)
class Converter:
    options: Options
    choice: Choice
    read: Callable[[Tensor], Tensor]  # a parameter's value, in fp32
    device: torch.device

    def survey(
        self,
        model: nn.Module,
        layers: Mapping[str, nn.Module],
        inputs: Mapping[str, Any],
        dtype: torch.dtype = torch.float32,
    ) -> dict[str, Finding]:
        """Run the float model once, choosing each layer's outliers and measuring its error."""
        found = dict.fromkeys(layers, Finding(unfit="the calibration rows never reach it"))

        def visit(name: str, x: Tensor) -> None:
            weight = self._weight(layers[name])
            columns = []
            if self.options.mode == "frozen":
                columns = outlier_columns(x, outlier_count(self.options.outliers, x.shape[1]))
            backend = self.choice.for_shape(weight.shape, self.device)
            found[name] = Finding(relative_error(x, weight, columns, backend), columns)

        for name in observe(model, layers, inputs, self.read, self.device, dtype, visit):
            found[name] = Finding(unfit="the model also uses its weight directly")
        return found

    def replace(
        self,
        model: nn.Module,
        layers: Mapping[str, Any],
        findings: Mapping[str, Finding],
        two_copies: bool = False,
    ) -> dict[str, dict[str, Any]]:
        """Convert the layers that are fit for it, and describe every one for the summary."""
        described: dict[str, dict[str, Any]] = {}
        replacements = {}
        for name, layer in layers.items():
            finding = findings[name]
            if finding.unfit:
                described[name] = {"backend": "float", "reason": finding.unfit}
                continue
            if self.options.max_error is not None and not finding.error <= self.options.max_error:
                reason = "its error is above max_error"
                described[name] = {"backend": "float", "reason": reason, "error": finding.error}
                continue
            backend = self.choice.for_shape(layer.weight.shape, self.device)
            described[name] = {"backend": backend.name, "error": finding.error}
            new: nn.Module
            if self.options.mode == "frozen":
                shape, read = shape_of(layer), self._reader(layer)
                new = FrozenLinear(shape, read, finding.columns, layer.bias, backend, two_copies)
                size = held_bytes(*shape, len(finding.columns), two_copies)
                described[name] |= {"outlier_columns": finding.columns, "bytes": size}
            else:
                conv1d = isinstance(layer, Conv1D)
                new = TrainedLinear(layer.weight, layer.bias, backend, conv1d, two_copies)
            replacements[layer] = new.train(layer.training)
        for name, module in list(model.named_modules(remove_duplicate=False)):
            if module in replacements:
                model.set_submodule(name, replacements[module])
        return described

    def _reader(self, layer: Any) -> Callable[[], Tensor]:
        """A lambda, since a deep copy of the model would also copy a partial's arguments."""
        return lambda: self._weight(layer)

    def _weight(self, layer: Any) -> Tensor:
        weight = self.read(layer.weight).to(self.device)
        return weight.T if isinstance(layer, Conv1D) else weight
