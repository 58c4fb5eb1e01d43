"""What would make a result depend on the layout: a note for most runs, a refusal in exact mode."""

from dataclasses import replace
from typing import Any

from isotrain.config.schema import Config
from isotrain.model.config_overrides import is_keyed, is_random
from isotrain.model.moe_aux_loss import asks_for_aux_loss, takes_aux_loss_by_example
from isotrain.runtime.job import ModelFacts
from isotrain.runtime.plugin_manager import Plugins, has_trait


def with_fixed_passes(config: Config) -> Config:
    """Each row gets its own micro-batch, and the attention kernel is not chosen by timing."""
    kernel = config.train.attention_kernel
    kernel = "flash" if kernel == "auto" else kernel
    train = replace(config.train, micro_batch=1, micro_tokens=None, attention_kernel=kernel)
    return replace(config, train=train)


def repeatability_problems(
    config: Config, plugins: Plugins, model_config: Any, facts: ModelFacts
) -> list[str]:
    if not config.train.exact:
        return []
    causes = _unkeyed_randomness(config, model_config, facts)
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


def _unkeyed_randomness(config: Config, model_config: Any, facts: ModelFacts) -> list[str]:
    """The random masks that are not keyed by example, and so change with the layout."""
    settings = model_config.get_text_config().to_dict()
    heads = not config.task.generates
    dropout = [key for key, value in settings.items() if is_random(key, value, heads)]
    reasons, fused = [], facts.device == "cuda" and facts.attention != "eager"
    if noise := [key for key in dropout if not is_keyed(key, False)]:
        reasons.append(f"random masks (model.config: {', '.join(noise)})")
    if any(key not in noise and not is_keyed(key, fused) for key in dropout):
        reasons.append("the masks that fused attention draws (model.attention=eager avoids it)")
    return reasons


def layout_dependence_notes(config: Config, model_config: Any, facts: ModelFacts) -> list[str]:
    """The parts of this run whose result does depend on the layout."""
    if config.train.exact:
        return []
    reasons = _unkeyed_randomness(config, model_config, facts)
    if asks_for_aux_loss(model_config) and not takes_aux_loss_by_example(model_config):
        reasons.append("the experts' balance loss")
    if config.optimizer.rounding:
        reasons.append(config.optimizer.rounding)
    if config.train.precision != "fp32":
        reasons.append(f"{config.train.precision} rounding")
    if not reasons:
        return []
    return [f"Another layout would differ slightly, through {'; '.join(reasons)}."]
