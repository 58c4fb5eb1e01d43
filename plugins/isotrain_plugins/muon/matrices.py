"""Which parameters Muon takes, and its update for one whole matrix."""

import torch
from torch import Tensor, nn

from isotrain import transformer_layers

_NOT_LINEAR = (nn.Embedding, nn.modules.conv._ConvNd)
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMS_SIZE = 0.2  # the root mean square of a typical step of AdamW's, at a rate of 1


def hidden_matrices(model: nn.Module) -> dict[nn.Parameter, str]:
    """The layers' trained linear maps, which include adapters and stacked experts."""
    modules = (module for layer in transformer_layers(model) for module in layer.modules())
    found = {
        parameter
        for module in modules
        if not (isinstance(module, _NOT_LINEAR) or type(module).__name__.endswith("Norm"))
        for name, parameter in module.named_parameters(recurse=False)
        # ZeRO-3 has emptied the parameter by now.
        if len(getattr(parameter, "ds_shape", parameter.shape)) > 1 and "bias" not in name
    }
    return {p: name for name, p in model.named_parameters() if p in found and p.requires_grad}


def orthogonal_step(direction: Tensor, rate: float, in_bf16: bool = False) -> Tensor:
    """Newton-Schulz iterations bring all singular values near 1. Each expert is taken alone."""
    rows, columns = direction.shape[-2:]
    wide = (direction.mT if rows > columns else direction).reshape(-1, *sorted((rows, columns)))
    wide = wide / torch.linalg.matrix_norm(wide, keepdim=True).clamp(min=1e-7)
    wide = wide.bfloat16() if in_bf16 else wide
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = wide @ wide.mT
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        wide = torch.baddbmm(wide, factor, wide, beta=linear)
    step = (wide.mT if rows > columns else wide).reshape(direction.shape).float()
    return step * (-rate * _ADAMS_SIZE * max(rows, columns) ** 0.5)
