"""Finds plugins, imports them, and checks what they declare."""

import dataclasses
import functools
import hashlib
import importlib
import inspect
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pluggy

from isotrain.config.options import Mark
from isotrain.config.registry import entry_points
from isotrain.config.suggest import did_you_mean, one_of
from isotrain.config.validate import is_supported, types_of
from isotrain.context import specs
from isotrain.errors import UserError

API_VERSION = 1
ENTRY_POINT_GROUP = "isotrain"
DEFAULT_ORDER = 100

Enabled = bool | Literal["auto"]


@dataclass(frozen=True)
class Source:
    """Where a plugin is. Knowing it imports nothing."""

    name: str
    module: str | None = None  # an entry point's value
    file: str | None = None  # absolute
    distribution: str | None = None

    @property
    def built_in(self) -> bool:
        return self.distribution == "isotrain"

    def __str__(self) -> str:
        return f"{self.name} ({self.file or self.module})"


@dataclass(frozen=True)
class Plugin:
    source: Source
    module: Any
    options: type | None
    hooks: tuple[str, ...]
    mark: Mark
    order: float
    enabled: Enabled  # by default


def installed() -> dict[str, list[Source]]:
    """Every entry point, by name. Two distributions may claim one name."""
    return {
        name: [Source(name, entry.value, distribution=owner) for owner, entry in claims.items()]
        for name, claims in entry_points(ENTRY_POINT_GROUP).items()
    }


def locate(name: str, file: str | None, sources: dict[str, list[Source]]) -> Source:
    claims = sources.get(name, [])
    if file is not None:
        if any(claim.built_in for claim in claims):
            raise UserError(f"plugins.{name}.file: {name} is a built-in plugin. Use another name.")
        return Source(name, file=str(Path(file).expanduser().absolute()))
    if not claims:
        raise UserError(
            f"plugins.{name}: no such plugin is installed.{did_you_mean(name, sources)}"
            f" `isotrain plugins` lists them; a local one needs plugins.{name}.file=PATH.py."
        )
    if len(claims) > 1:
        owners = one_of(sorted(str(claim.distribution) for claim in claims), "and")
        raise UserError(f"The plugin name {name} is claimed by {owners}. Uninstall one.")
    return claims[0]


def load(source: Source) -> Plugin:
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


def hook_arguments() -> dict[str, tuple[str, ...]]:
    """Every hook's name, with the arguments that it offers."""
    return {
        name: tuple(inspect.signature(function).parameters)
        for name, function in vars(specs).items()
        if hasattr(function, "isotrain_spec")
    }


def new_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("isotrain")
    manager.add_hookspecs(specs)
    return manager


def _import(source: Source) -> Any:
    if source.file is None:
        name, _, attribute = str(source.module).partition(":")
        module = importlib.import_module(name.strip())
        return functools.reduce(getattr, filter(None, attribute.strip().split(".")), module)
    code = Path(source.file).read_bytes()
    # Named by its content, so that a long-lived process sees an edit.
    name = "isotrain_local_" + hashlib.sha256(source.file.encode() + code).hexdigest()[:16]
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = source.file
        try:
            exec(compile(code, source.file, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@functools.cache
def _inspect(source: Source, module: Any) -> Plugin:
    wanted = getattr(module, "API_VERSION", API_VERSION)
    if wanted != API_VERSION:
        raise UserError(
            f"Plugin {source} wants plugin API version {wanted!r}, and this Isotrain has"
            f" version {API_VERSION}. Install releases that match."
        )
    options = getattr(module, "Options", None)
    layout_only = getattr(module, "LAYOUT_ONLY", False)
    mark = getattr(module, "MARK", Mark.LAYOUT if layout_only else Mark.MEANING)
    order = getattr(module, "ORDER", DEFAULT_ORDER)
    hooks, faults = _read_hooks(module)
    faults += _options_faults(options)
    if not isinstance(mark, Mark):
        faults.append(f"MARK is {mark!r}. Use a member of isotrain.Mark.")
    if not isinstance(order, int | float):
        faults.append(f"ORDER is {order!r}. Use a number.")
    if faults:
        raise UserError(*(f"Plugin {source}: {fault}" for fault in faults))
    enabled = getattr(module, "ENABLED", False) if source.built_in else source.file is not None
    return Plugin(source, module, options, hooks, mark, order, enabled)


def _read_hooks(module: Any) -> tuple[tuple[str, ...], list[str]]:
    known, manager = hook_arguments(), new_manager()
    hooks, faults = set(), []
    for name in dir(module):
        marks = manager.parse_hookimpl_opts(module, name)
        function = getattr(module, name) if marks is not None or name in known else None
        if function is None or not inspect.isroutine(function):
            continue
        hook = (marks and marks.get("specname")) or name
        parameters = inspect.signature(function).parameters.values()
        strange = [p.name for p in parameters if p.name not in known.get(hook, ())]
        if marks is None:
            if parameters and not strange and function.__module__ == module.__name__:
                faults.append(f"{name} would never be called. Add @hookimpl, or rename it.")
        elif hook not in known:
            if not marks.get("optionalhook"):
                advice = did_you_mean(hook, known) or f" The hooks are {one_of(known, 'and')}."
                faults.append(f"{hook} is not a hook.{advice}")
        elif strange:
            offered = one_of(known[hook], "and")
            faults.append(f"{hook} has no argument {one_of(strange)}. It offers {offered}.")
        elif any(marks.get(mark) for mark in ("wrapper", "hookwrapper", "tryfirst", "trylast")):
            faults.append(f"{hook} must use plain @hookimpl. Set ORDER to choose its turn.")
        elif hook in hooks:
            faults.append(f"{hook} is implemented twice. Join the two.")
        else:
            hooks.add(hook)
    return tuple(hook for hook in known if hook in hooks), faults


def _options_faults(options: Any) -> list[str]:
    if options is None:
        return []
    if not (isinstance(options, type) and dataclasses.is_dataclass(options)):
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
