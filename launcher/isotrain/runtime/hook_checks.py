"""Checks a plugin's hooks against their specifications, with messages that say what to mend."""

import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from isotrain.config.plugin_catalog import Plugin, marked
from isotrain.config.suggest import did_you_mean, one_of
from isotrain.runtime import hooks
from isotrain.support.errors import UserError

CORE_HOOKS = {name: f for name, f in vars(hooks).items() if hasattr(f, "isotrain_spec")}


def declared_hooks(plugins: Iterable[Plugin]) -> dict[str, Any]:
    """The specifications that these plugins add for others, by name."""
    declared: dict[str, Any] = {}
    for plugin in plugins:
        for name, spec in _declared_specs(plugin).items():
            if name in CORE_HOOKS or declared.setdefault(name, spec) is not spec:
                raise UserError(
                    f"Plugin {plugin.source}: the hook {name} is declared already. Rename yours."
                )
    return declared


@functools.cache
def implementations(plugin: Plugin) -> list[tuple[str, Any, Mapping[str, Any]]]:
    """The hook's name, the function and pluggy's options, for each hook that it implements."""
    found = []
    for name, function in marked(plugin.holder, "isotrain_impl").items():
        static = inspect.getattr_static(plugin.holder, name)
        options = getattr(function, "isotrain_impl", None) or static.isotrain_impl
        found.append((options.get("specname") or name, function, options))
    return found


def hooks_of(plugin: Plugin) -> list[str]:
    """The hooks that a plugin implements. The core's come first, in the order of hooks.py."""
    implemented = dict.fromkeys(hook for hook, _, _ in implementations(plugin))
    return [hook for hook in CORE_HOOKS | implemented if hook in implemented]


def hook_faults(plugin: Plugin, declared: Mapping[str, Any]) -> list[str]:
    known = tuple((CORE_HOOKS | dict(declared)).items())
    return [f"Plugin {plugin.source}: {fault}" for fault in _faults(plugin, known)]


@functools.cache
def _declared_specs(plugin: Plugin) -> dict[str, Any]:
    return marked(plugin.module, "isotrain_spec") | marked(plugin.holder, "isotrain_spec")


@functools.cache
def _faults(plugin: Plugin, known: tuple[tuple[str, Any], ...]) -> list[str]:
    offered = {name: _arguments(spec) for name, spec in known}
    faults, seen = list(_undecorated(plugin, offered)), set()
    for hook, function, options in implementations(plugin):
        wraps = options.get("wrapper") or options.get("hookwrapper")
        if hook not in offered:
            if not options.get("optionalhook"):
                advice = did_you_mean(hook, offered) or (
                    " If another plugin declares it, turn that one on, or use"
                    f" @hookimpl(optionalhook=True). The hooks are {one_of(offered, 'and')}."
                )
                faults.append(f"{hook} is not a hook.{advice}")
        elif unknown := [name for name in _arguments(function) if name not in offered[hook]]:
            arguments = one_of(offered[hook], "and")
            faults.append(f"{hook} has no argument {one_of(unknown)}. It offers {arguments}.")
        elif wraps and not inspect.isgeneratorfunction(function):
            faults.append(f"{hook} is a wrapper, and never yields. Add `return (yield)`.")
        elif hook in seen:
            faults.append(f"{hook} is implemented twice. Join the two.")
        seen.add(hook)
    return faults


def _undecorated(plugin: Plugin, offered: Mapping[str, list[str]]) -> Iterator[str]:
    """Functions of the plugin's own that look like hooks, and lack the decorator."""
    holder = plugin.holder
    decorated = marked(holder, "isotrain_impl") | _declared_specs(plugin)
    module_name = holder.__name__ if inspect.ismodule(holder) else holder.__module__
    for name in offered:
        if name in decorated:
            continue
        function = getattr(holder, name, None)
        if inspect.isroutine(function) and function.__module__ == module_name:
            arguments = _arguments(function)
            if arguments and set(arguments) <= set(offered[name]):
                yield f"{name} would never be called. Add @hookimpl, or rename it."


def _arguments(function: Any) -> list[str]:
    return [name for name in inspect.signature(function).parameters if name != "self"]
