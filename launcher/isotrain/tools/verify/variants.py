"""Variants of a config, for the plain loop and for the search for a fault."""

from collections.abc import Mapping
from typing import Any

from isotrain.config.convert import changed, flatten, mark_of
from isotrain.config.options import Mark
from isotrain.config.plugins import plugin_mark, to_plain
from isotrain.config.schema import Config
from isotrain.config.validate import default_of

Changes = Mapping[str, Any]  # by dotted key

# These turn the fast paths off. The search for a fault tries them in this order.
PLAIN_PATHS = {
    "train.compile": False,
    "train.loss": "model",
    "train.packed_attention": "mask",
    "train.micro_tokens": None,
    "model.attention": None,
}


def enabled_plugins(config: Config) -> dict[str, Any]:
    return {name: section for name, section in (config.plugins or {}).items() if section.enabled}


def layout_options(config: Config) -> dict[str, Any]:
    """The defaults of the LAYOUT options that this config changes in plugins marked MEANING."""
    values, found = flatten(config), {}
    for name, section in enabled_plugins(config).items():
        if plugin_mark(section) is not Mark.MEANING:
            continue
        for option, field in section.__dataclass_fields__.items():
            key, default = f"plugins.{name}.{option}", to_plain(default_of(field))
            if values.get(key, default) != default and mark_of(config, key) is Mark.LAYOUT:
                found[key] = default
    return found


def meaning_of(config: Config, active: tuple[str, ...]) -> Config:
    """The same run in one process and fp32, with only the active plugins marked MEANING."""
    off = {
        f"plugins.{name}.enabled": False
        for name, section in enabled_plugins(config).items()
        if name not in active or plugin_mark(section) is not Mark.MEANING
    }
    plain = {
        "cluster": {"timeout": config.cluster.timeout},
        "parallel": {},
        "deepspeed": {},
        "train.micro_batch": 1,
        "train.precision": "fp32",
    }
    return changed(config, plain | PLAIN_PATHS | layout_options(config) | off)
