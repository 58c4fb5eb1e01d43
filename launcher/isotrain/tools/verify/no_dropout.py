"""A plugin that `verify` puts last, to turn off the dropout layers that other plugins add."""

import math
from typing import Any

from isotrain.runtime.hooks import hookimpl

NAME = "verify_no_dropout"
ORDER = math.inf
ALLOWS_FAST_PATHS = True


@hookimpl
def transform_model(model: Any) -> None:
    from torch.nn.modules.dropout import _DropoutNd

    for module in model.modules():
        if isinstance(module, _DropoutNd):
            module.p = 0.0
