"""What is known of a model without running it, and which plugins apply to it."""

from typing import Any

from isotrain.config.schema import Config
from isotrain.context.manager import Plugins
from isotrain.job import ModelFacts
from isotrain.models.description import ModelDescription
from isotrain.probes import machine
from isotrain.probes.third_parties import third_party_changes


def model_facts(
    config: Config, description: ModelDescription, skeleton: Any, device: machine.Device
) -> ModelFacts:
    """What is known without running the model."""
    return ModelFacts(
        parameters=sum(parameter.numel() for parameter in skeleton.parameters()),
        encoder_decoder=bool(description.config.is_encoder_decoder),
        device=device,
        device_bytes=machine.device_bytes(config, device),
        attention=skeleton.config._attn_implementation,
        third_party_changes=third_party_changes(config, skeleton),
        model_config=description.config.to_dict(),
    )


def active_plugins(
    config: Config, facts: ModelFacts, problems: list[str], probe: Any = None
) -> tuple[Plugins, dict[str, str]]:
    """The plugins that apply, and why the others stand down. Adds refusals to `problems`."""
    enabled = Plugins(config)
    stood_down = enabled.by_plugin("stand_down", config=config, facts=facts, probe=probe)
    problems += [
        f"plugins.{name}.enabled=true cannot work here: {reason.rstrip('.')}. "
        "Set it to auto or false."
        for name, reason in stood_down.items()
        if config.plugins[name].enabled is True
    ]
    return Plugins(config, [name for name in enabled.names if name not in stood_down]), stood_down
