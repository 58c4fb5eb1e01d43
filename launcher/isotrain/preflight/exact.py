"""What keeps a run from being exact, of the things that only the launch finds out."""

from typing import Any

from isotrain.config.schema import Config
from isotrain.preflight.notes import random_exceptions
from isotrain.runtime.job import ModelFacts
from isotrain.runtime.plugin_manager import Plugins, has_trait


def exact_problems(
    config: Config, plugins: Plugins, model_config: Any, facts: ModelFacts
) -> list[str]:
    if not config.train.exact:
        return []
    causes = random_exceptions(config, model_config, facts)
    for name in plugins.names:
        if has_trait(config.plugins[name], "REDUCES_GRADIENTS"):
            causes.append(f"plugins.{name}, which reduces the gradients")
    causes += [
        f"the optimizer of plugins.{name}" for name in plugins.implementers("build_optimizer")
    ]
    if config.train.attention_kernel not in ("auto", "flash"):
        causes.append(f"train.attention_kernel={config.train.attention_kernel}")
    if config.train.precision == "fp16":
        causes.append("fp16, which train.precision=auto means on this GPU")
    return [f"train.exact=true cannot run with {cause}. Remove one of them." for cause in causes]
