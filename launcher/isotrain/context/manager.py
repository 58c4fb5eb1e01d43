"""Calls the hooks of a run's plugins, in their declared order."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from isotrain.config.catalog import hook_arguments, new_manager
from isotrain.config.options import Mark
from isotrain.config.plugins import plugin_of
from isotrain.config.schema import Config
from isotrain.errors import IsotrainError, PluginError


class _Implementation(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[str, ...]


class Plugins:
    """The named plugins; by default, all whose `enabled` is true or auto."""

    def __init__(self, config: Config, names: Sequence[str] | None = None) -> None:
        sections = config.plugins or {}
        if names is None:
            names = [name for name, section in sections.items() if section.enabled]
        self._plugins = {name: plugin_of(sections[name]) for name in names}
        self.names = tuple(sorted(names, key=lambda name: (self._plugins[name].order, name)))
        # pluggy's own call loop can neither say whose result or error it holds nor pass one
        # plugin's result to the next, so it collects the implementations and we call them.
        self._hooks: dict[str, dict[str, _Implementation]] = {hook: {} for hook in hook_arguments()}
        for name in self.names:
            manager = new_manager()  # one each, since two names may share a module
            manager.register(self._plugins[name].module, name)
            for hook in self._plugins[name].hooks:
                (found,) = getattr(manager.hook, hook).get_hookimpls()
                arguments = tuple(inspect.signature(found.function).parameters)
                self._hooks[hook][name] = _Implementation(found.function, arguments)

    def mark(self, name: str) -> Mark:
        return self._plugins[name].mark

    def declare(self, trait: str) -> bool:
        """Whether any of these plugins' modules sets this attribute, such as `JOINS_ROWS`."""
        return any(getattr(plugin.module, trait, False) for plugin in self._plugins.values())

    def implementers(self, hook: str) -> list[str]:
        return list(self._hooks[hook])

    def call(self, name: str, hook: str, /, **arguments: Any) -> Any:
        """Call one plugin's hook. Returns None if it has none."""
        found = self._hooks[hook].get(name)
        if found is None:
            return None
        wanted = {argument: arguments[argument] for argument in found.arguments}
        try:
            return found.function(**wanted)
        except IsotrainError:
            raise
        except Exception as error:
            message = f"Plugin {name} failed in {hook}: {type(error).__name__}: {error}"
            raise PluginError(message) from error

    def each(self, hook: str, /, **arguments: Any) -> list[tuple[str, Any]]:
        """Call every plugin, and return the results that are not None, by name."""
        results = [(name, self.call(name, hook, **arguments)) for name in self._hooks[hook]]
        return [(name, result) for name, result in results if result is not None]

    def first(self, hook: str, /, **arguments: Any) -> Any:
        """Call plugins until one returns something, and return that."""
        for name in self._hooks[hook]:
            result = self.call(name, hook, **arguments)
            if result is not None:
                return result
        return None

    def chain(self, hook: str, key: str, /, **arguments: Any) -> Any:
        """Hand `arguments[key]` from plugin to plugin. Each may return a replacement."""
        for name in self._hooks[hook]:
            result = self.call(name, hook, **arguments)
            if result is not None:
                arguments[key] = result
        return arguments[key]


def check_plugins(config: Config) -> list[str]:
    messages = []
    for name, result in Plugins(config).each("check_config", config=config):
        for message in map(str, [result] if isinstance(result, str) else result):
            messages.append(message if name in message else f"Plugin {name}: {message}")
    return messages
