"""Finds plugins, imports them, and checks what they declare."""

import functools
import inspect
from dataclasses import dataclass
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import Any, Literal

from isotrain.config.options import Mark
from isotrain.config.registry import entry_points
from isotrain.config.suggest import did_you_mean, one_of
from isotrain.config.text import read_path
from isotrain.config.user_files import import_file
from isotrain.config.validate import is_section, is_supported, types_of
from isotrain.support.errors import UserError

API_VERSION = 1
ENTRY_POINT_GROUP = "isotrain"
DEFAULT_ORDER = 100

Enabled = bool | Literal["auto"]


@dataclass(frozen=True)
class PluginSource:
    """Where a plugin is, which is found without importing the plugin."""

    name: str
    module: str | None = None  # an entry point's value
    file: str | None = None  # absolute
    distribution: str | None = None

    @property
    def built_in(self) -> bool:
        return self.distribution == "isotrain"

    def __str__(self) -> str:
        return f"{self.name} ({self.file or self.module})"


class Plugin:
    """An imported plugin, and what it declares."""

    def __init__(self, source: PluginSource, module: Any, holder: Any) -> None:
        self.source = source
        self.module = module  # what was imported; `declared` falls back to its attributes
        self.holder = holder  # the module, class or object that has its hooks
        self.options = self.declared("Options")
        layout_only = self.declared("LAYOUT_ONLY")
        self.mark: Mark = self.declared("MARK", Mark.LAYOUT if layout_only else Mark.MEANING)
        self.order: float = self.declared("ORDER", DEFAULT_ORDER)
        # The default of `plugins.NAME.enabled`.
        self.enabled: Enabled = (
            self.declared("ENABLED", False) if source.built_in else source.file is not None
        )

    def declared(self, name: str, default: Any = None) -> Any:
        return getattr(self.holder, name, getattr(self.module, name, default))


def installed() -> dict[str, list[PluginSource]]:
    """Every entry point, by name. Two distributions may claim one name."""
    return {
        name: [
            PluginSource(name, entry.value, distribution=owner) for owner, entry in claims.items()
        ]
        for name, claims in entry_points(ENTRY_POINT_GROUP).items()
    }


def locate(name: str, file: str | None, sources: dict[str, list[PluginSource]]) -> PluginSource:
    claims = sources.get(name, [])
    if file is not None:
        if any(claim.built_in for claim in claims):
            raise UserError(f"plugins.{name}.file: {name} is a built-in plugin. Use another name.")
        return PluginSource(name, file=str(read_path(file).absolute()))
    if not claims:
        raise UserError(
            f"plugins.{name}: no such plugin is installed.{did_you_mean(name, sources)}"
            f" `isotrain plugins` lists them; a local one needs plugins.{name}.file=PATH.py."
        )
    if len(claims) > 1:
        owners = one_of(sorted(str(claim.distribution) for claim in claims), "and")
        raise UserError(f"The plugin name {name} is claimed by {owners}. Uninstall one.")
    return claims[0]


def load(source: PluginSource) -> Plugin:
    """Import and check a plugin, or raise a UserError that names it."""
    if source.file is not None and not Path(source.file).is_file():
        raise UserError(f"plugins.{source.name}.file: {source.file} is not a file. Check the path.")
    try:
        module = _import(source)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"Plugin {source} fails to import: {type(error).__name__}: {error}."
            " Repair it, or leave it out of the config."
        ) from error
    return _inspect(source, module)


def _import(source: PluginSource) -> Any:
    if source.file is None:
        return EntryPoint(source.name, str(source.module), ENTRY_POINT_GROUP).load()
    return import_file(Path(source.file))


@functools.cache
def _inspect(source: PluginSource, module: Any) -> Plugin:
    holders = _holders(module)
    plugin = Plugin(source, module, holders[0] if holders else module)
    if (wanted := plugin.declared("API_VERSION", API_VERSION)) != API_VERSION:
        raise UserError(
            f"Plugin {source} wants plugin API version {wanted!r}, and this Isotrain has"
            f" version {API_VERSION}. Install releases that match."
        )
    faults = _options_faults(plugin.options)
    if len(holders) > 1:
        places = one_of(("the module" if h is module else h.__name__ for h in holders), "and")
        faults.append(f"{places} each have hooks. Keep them in one place.")
    if not isinstance(plugin.mark, Mark):
        faults.append(f"MARK is {plugin.mark!r}. Use a member of isotrain.Mark.")
    if not isinstance(plugin.order, int | float):
        faults.append(f"ORDER is {plugin.order!r}. Use a number.")
    if faults:
        raise UserError(*(f"Plugin {source}: {fault}" for fault in faults))
    return plugin


def _holders(module: Any) -> list[Any]:
    """Where a module keeps hooks: in itself, or in the classes that it defines."""
    if not inspect.ismodule(module):
        return [module]
    if "PLUGIN" in vars(module):  # It names an object that may be defined elsewhere.
        return [module.PLUGIN]
    classes = [kind for _, kind in inspect.getmembers(module, inspect.isclass)]
    defined = dict.fromkeys(kind for kind in classes if kind.__module__ == module.__name__)
    leaves = [kind for kind in defined if set(defined).isdisjoint(type.__subclasses__(kind))]
    return [holder for holder in (module, *leaves) if marked(holder, "isotrain_impl")]


def marked(holder: Any, mark: str) -> dict[str, Any]:
    """The functions on which one of pluggy's decorators has left this attribute, by name."""
    return {
        name: getattr(holder, name)
        for name, routine in inspect.getmembers_static(holder, inspect.isroutine)
        if hasattr(routine, mark) or hasattr(getattr(routine, "__func__", None), mark)
    }


def _options_faults(options: Any) -> list[str]:
    if options is None:
        return []
    if not is_section(options):
        return ["Options is not a dataclass. Add @dataclass."]
    try:
        names = types_of(options)
    except NameError as error:
        return [f"an annotation in Options cannot be resolved: {error}. Import it at the top."]
    faults = []
    for name, kind in names.items():
        if name in ("enabled", "file"):
            faults.append(f"every plugin already has the option {name}. Rename yours.")
        elif not is_supported(kind):
            faults.append(f"a config cannot hold Options.{name}, a {kind}. Use a simpler type.")
    return faults
