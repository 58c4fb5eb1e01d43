"""Registers a run's plugins with pluggy, in their declared order."""

import contextlib
import inspect
from collections.abc import Callable, Container, Generator, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pluggy

from isotrain.config.convert import changed
from isotrain.config.options import Mark
from isotrain.config.plugin_catalog import Plugin, installed, load, marked
from isotrain.config.plugins import plugin_mark, plugin_of
from isotrain.config.schema import Config
from isotrain.config.suggest import one_of
from isotrain.config.text import read_path
from isotrain.runtime import hooks
from isotrain.runtime.contracts import check_result
from isotrain.runtime.hook_checks import declared_hooks, hook_faults
from isotrain.support.errors import IsotrainError, PluginError, UserError


class Plugins:
    """The named plugins; by default, all whose `enabled` is true or auto."""

    def __init__(self, config: Config, names: Sequence[str] | None = None) -> None:
        self._sections = sections = config.plugins or {}
        enabled = [name for name, section in sections.items() if section.enabled]
        chosen = enabled if names is None else names
        self._plugins = {name: plugin_of(sections[name]) for name in chosen}
        self.names = tuple(sorted(chosen, key=lambda name: (self._plugins[name].order, name)))
        # A hook stays known when the plugin that declares it stands down.
        declarers = [sections[name]._plugin for name in enabled if sections[name]._plugin]
        declared = declared_hooks([*declarers, *self._plugins.values()])
        faults = [f for plugin in self._plugins.values() for f in hook_faults(plugin, declared)]
        if faults:
            raise UserError(*faults)

        self._manager = pluggy.PluginManager("isotrain")
        self._manager.add_hookspecs(hooks)
        if declared:
            self._manager.add_hookspecs(SimpleNamespace(**declared))  # type: ignore[arg-type]
        self._answers: dict[str, list[tuple[str, Any]]] = {}
        self.hook = self._manager.hook
        for name in reversed(self.names):  # pluggy calls the last registered first
            self._register(name)

    def mark(self, name: str) -> Mark:
        return self._plugins[name].mark

    def any_has_trait(self, trait: str) -> bool:
        """Whether any of these plugins has this trait, such as `JOINS_ROWS`."""
        return any(has_trait(self._sections[name], trait) for name in self.names)

    def implementers(self, hook: str) -> list[str]:
        """The plugins that implement this hook, in the order of their calls."""
        return list(dict.fromkeys(impl.plugin_name for impl in self._implementations(hook)))

    def third_party_implementers(self, hook: str) -> list[str]:
        return [name for name in self.implementers(hook) if not self._plugins[name].source.built_in]

    def data_shapes(self, config: Config) -> list[Any]:
        return [shape for shapes in self.hook.data_shapes(config=config) for shape in shapes]

    def model_problems(self, skeleton: Any, config: Config) -> list[str]:
        """What the plugins' `check_model` hooks object to."""
        results = self.hook.check_model(model=skeleton, config=config)
        return [message for result in results for message in _as_list(result)]

    def call(self, name: str, hook: str, /, **arguments: Any) -> Any:
        """Call one plugin's hook alone."""
        return self._only(hook, {name})(**arguments)

    def by_plugin(self, hook: str, /, **arguments: Any) -> dict[str, Any]:
        """Each plugin's result, by its name. A result that a wrapper added is the wrapper's."""
        given = self._answers[hook] = []
        try:
            results = getattr(self.hook, hook)(**arguments)
        finally:
            del self._answers[hook]
        answers = {}
        for result in results:
            makers = (name for name, answer in given if answer is result and name not in answers)
            answers[next(makers, self.implementers(hook)[0])] = result
        return answers

    def chain(
        self,
        hook: str,
        key: str,
        /,
        skip: Container[str] = (),
        check: Callable[[str, Any], None] = lambda name, value: None,
        **arguments: Any,
    ) -> Any:
        """Hand `arguments[key]` from plugin to plugin, inside the wrappers. Each may replace it.

        `check` is given each plugin's name, and the value that it has left.
        """
        impls = [impl for impl in self._implementations(hook) if impl.plugin_name not in skip]
        wrappers = {impl.plugin_name for impl in impls if impl.wrapper or impl.hookwrapper}
        steps = [impl.plugin_name for impl in impls if impl.plugin_name not in wrappers]
        current = dict(arguments)

        def call_in_turn() -> Any:
            for name in steps:
                if (result := self.call(name, hook, **current)) is not None:
                    current[key] = result
                check(name, current[key])
            return current[key]

        result = self._only(hook, wrappers).call_extra([call_in_turn], arguments)
        result = current[key] if result is None else result
        if wrappers:
            check(min(wrappers), result)
        return result

    def _implementations(self, hook: str) -> list[pluggy.HookImpl]:
        return getattr(self.hook, hook).get_hookimpls()[::-1]

    def _only(self, hook: str, names: Container[str]) -> pluggy.HookCaller:
        others = [i.plugin for i in self._implementations(hook) if i.plugin_name not in names]
        return self._manager.subset_hook_caller(hook, others)

    def _register(self, name: str) -> None:
        holder = self._plugins[name].holder
        if inspect.isclass(holder):
            # The instance lives with its options, so all the hooks of a process and run share it.
            kept = vars(self._sections[name])
            if "_instance" not in kept:
                with _blaming(name, "its constructor"):
                    kept["_instance"] = holder()
            holder = kept["_instance"]
        # pluggy registers an object only once, but two plugins may share a module.
        proxy = type(name, (), {})()
        vars(proxy).update(marked(holder, "isotrain_impl"))
        self._manager.register(proxy, name)
        for caller in self._manager.get_hookcallers(proxy) or ():
            for impl in caller.get_hookimpls():
                if impl.plugin is proxy:
                    self._guard(impl, caller.name)

    def _guard(self, impl: Any, hook: str) -> None:
        """Name the plugin in its errors, and also pass it the arguments that have a default."""
        function, name = impl.function, impl.plugin_name
        parameters = tuple(inspect.signature(function).parameters)

        def call(*values: Any) -> Any:
            with _blaming(name, hook):
                result = function(**dict(zip(parameters, values, strict=True)))
            check_result(name, hook, result)
            self._answers.get(hook, []).append((name, result))
            return result

        def wrap(*values: Any) -> Generator[None, Any, Any]:
            with _blaming(name, hook):
                return (yield from function(**dict(zip(parameters, values, strict=True))))

        impl.function = wrap if impl.wrapper or impl.hookwrapper else call
        impl.argnames, impl.kwargnames = parameters, ()


def _as_list(messages: Any) -> list[str]:
    return [messages] if isinstance(messages, str) else list(map(str, messages))


@contextlib.contextmanager
def _blaming(name: str, hook: str) -> Iterator[None]:
    try:
        yield
    except IsotrainError:
        raise
    except Exception as error:
        message = f"Plugin {name} failed in {hook}: {type(error).__name__}: {error}"
        raise PluginError(message, plugin=name) from error


def outside_a_run(plugin: Plugin) -> Plugins:
    """One plugin alone, which may implement a hook that any installed plugin declares."""
    plugins = {plugin.source.name: plugin}
    if hook_faults(plugin, declared_hooks([plugin])):
        for name, (source, *_) in installed().items():
            with contextlib.suppress(UserError):
                plugins.setdefault(name, load(source))
    sections = {name: SimpleNamespace(_plugin=plugins[name], enabled=True) for name in plugins}
    return Plugins(Config(plugins=sections), [plugin.source.name])


def has_trait(section: Any, trait: str) -> bool:
    """A trait is an attribute of the plugin: true, or a function of its options."""
    value = plugin_of(section).declared(trait, False)
    return bool(value(section) if callable(value) else value)


def serves_model(section: Any) -> bool:
    """Whether this plugin matters after training, when the run's model is built again."""
    return plugin_mark(section) is Mark.MEANING or has_trait(section, "SERVES_INFERENCE")


def plugins_with(trait: str, config: Config) -> list[str]:
    """The enabled plugins that declare this trait, such as `TRAINS_FEW_PARAMETERS`."""
    sections = (config.plugins or {}).items()
    return [name for name, section in sections if section.enabled and has_trait(section, trait)]


def with_plugin_values(config: Config) -> Config:
    """The config with the plugins' `complete_config` values. Load errors are left to the checks."""
    try:
        plugins = Plugins(config)
    except IsotrainError:
        return config
    for values in filter(None, plugins.hook.complete_config(config=config)):
        config = changed(config, values)
    return config


def _holds_only_an_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file()


def check_adapter(config: Config) -> list[str]:
    """Refuses what only a plugin with an adapter can do, if none is on."""
    name = config.model.name
    if config.run.export == "adapter":
        need = "To export an adapter, the run must have one."
    elif name and _holds_only_an_adapter(read_path(name)):
        need = f"model.name={name} is an adapter."
    else:
        return []
    able = [name for name, section in config.plugins.items() if has_trait(section, "HAS_ADAPTER")]
    if any(config.plugins[name].enabled for name in able):
        return []
    return [f"{need} Train with {one_of(f'plugins.{name}.enabled=true' for name in able)}."]


def check_plugins(config: Config) -> list[str]:
    try:
        plugins = Plugins(config)
    except IsotrainError as error:
        return str(error).splitlines()
    messages = check_adapter(config)
    for name, result in plugins.by_plugin("check_config", config=config).items():
        for message in _as_list(result):
            messages.append(message if name in message else f"Plugin {name}: {message}")
    return messages
