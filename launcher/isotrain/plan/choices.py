"""The options that plugins leave to be chosen by the memory that there is."""

from dataclasses import replace
from typing import Any

from isotrain.config.plugins import PluginSections
from isotrain.config.schema import Config
from isotrain.context.manager import Plugins

Choice = dict[str, dict[str, Any]]  # plugin -> option -> value


def memory_choices(config: Config, plugins: Plugins, skeleton: Any) -> list[Choice]:
    """From the fastest to the leanest. Each plugin gives all that it can before the next does."""
    offered = plugins.by_plugin("memory_choices", model=skeleton, config=config).items()
    choices: list[Choice] = [{name: values[0] for name, values in offered if values}]
    for name, values in offered:
        choices += [choices[-1] | {name: one} for one in values[1:]]
    return choices


def with_choice(config: Config, choice: Choice) -> Config:
    if not choice:
        return config
    chosen = {name: replace(config.plugins[name], **values) for name, values in choice.items()}
    return replace(config, plugins=PluginSections({**config.plugins, **chosen}))


def shown(choice: Choice) -> dict[str, Any]:
    return {
        f"plugins.{name}.{key}": round(value, 3) if isinstance(value, float) else value
        for name, values in choice.items()
        for key, value in values.items()
    }
