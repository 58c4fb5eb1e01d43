"""Each parameter's learning rate, as a share of `optimizer.lr`."""

from itertools import takewhile

from torch import nn

from isotrain.config.sections.optimization import Optimizer
from isotrain.model.freezing import named_by
from isotrain.model.skeleton import transformer_layers
from isotrain.support.errors import UserError


def rate_scales(model: nn.Module, options: Optimizer) -> dict[str, float]:
    """By name, for the whole model as the plugins leave it."""
    scales = dict.fromkeys(model.parameters(), 1.0)
    if options.layer_decay != 1:
        scales |= {p: options.layer_decay**depth for p, depth in _depths(model).items()}
    factors: dict[nn.Parameter, float] = {}
    for pattern, factor in options.lr_scales.items():
        named = {parameter for parameter in named_by(model, pattern) if parameter.requires_grad}
        if not named or factor < 0:
            fault = "has a negative factor" if named else "matches no parameter that trains"
            raise UserError(f"optimizer.lr_scales: {pattern!r} {fault}.")
        factors |= dict.fromkeys(named, factor)
    return {name: scales[p] * factors.get(p, 1.0) for name, p in model.named_parameters()}


def _depths(model: nn.Module) -> dict[nn.Parameter, int]:
    """The last layer is at depth 1, and the embeddings lie below the first. A head has none."""
    layers = transformer_layers(model)
    depths = {p: len(layers) - n for n, layer in enumerate(layers) for p in layer.parameters()}
    below = takewhile(lambda parameter: parameter not in depths, model.parameters())
    return dict.fromkeys(below, len(layers) + 1) | depths
