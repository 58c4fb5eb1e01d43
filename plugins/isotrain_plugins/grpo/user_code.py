"""Finds the functions that a config names, and calls them within a time limit."""

from __future__ import annotations

import asyncio
import functools
import inspect
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isotrain import Registry, UserError, import_file

if TYPE_CHECKING:
    from isotrain_plugins.grpo import Grpo

_REGISTRIES = {"reward_funcs": Registry("reward"), "sampler": Registry("sampler")}
_MODEL_FILES = ("*.json", "*.safetensors", "*.jinja")


def load(key: str, name: str) -> Any:
    """What `task.KEY=NAME` names. For a reward model, that is its folder."""
    registry: Mapping[str, Any] = _REGISTRIES.get(key, {})
    if name in registry:
        return registry[name]
    if key == "reward_funcs" and (Path(name).expanduser() / "config.json").is_file():
        return Path(name).expanduser()
    if not (file := _file_of(name)):
        others = f", or one of {', '.join(registry)}" if registry else ""
        raise UserError(f"task.{key}: {name} is unknown. Give FILE.py:NAME{others}.")
    if not file.is_file():
        raise UserError(f"task.{key}: there is no file {file}.")
    try:
        module = import_file(file)
    except (Exception, SystemExit) as error:
        raise UserError(f"task.{key}: {file} fails to import: {described(error)}") from error
    attribute = name.rpartition(":")[2]
    if not callable(found := getattr(module, attribute, None)):
        raise UserError(f"task.{key}: {file} has no function or class {attribute}.")
    return found


def load_all(task: Grpo) -> None:
    for key, name in _named(task):
        load(key, name)


def files_of(task: Grpo) -> list[Path]:
    """The users' files and the third parties' modules. Missing ones are left out."""
    files = []
    for key, name in _named(task):
        if name in _REGISTRIES.get(key, {}):
            with suppress(UserError):
                module = inspect.getmodule(load(key, name))
                if module and module.__file__ and module.__package__ != __package__:
                    files.append(Path(module.__file__))
        elif file := _file_of(name):
            files.append(file)
        else:
            folder = Path(name).expanduser()
            files += sorted(file for pattern in _MODEL_FILES for file in folder.glob(pattern))
    return [file for file in dict.fromkeys(files) if file.is_file()]


def call_all(calls: Sequence[Callable[[], Any]], seconds: float) -> list[Any]:
    """Each call's result, or the exception that it raised. Async calls wait side by side."""
    results: list[Any] = []
    for call in calls:
        results.append(_outcome(call, seconds))
        if isinstance(results[-1], Hung):  # The others would probably hang as well.
            return results + results[-1:] * (len(calls) - len(results))
    waiting = {n: result for n, result in enumerate(results) if inspect.isawaitable(result)}
    if not waiting:
        return results
    loop = _event_loop()
    tasks = {n: asyncio.ensure_future(awaitable, loop=loop) for n, awaitable in waiting.items()}
    hung = _outcome(lambda: loop.run_until_complete(asyncio.wait(tasks.values())), seconds)
    for number, task in tasks.items():
        if task.cancel() or task.cancelled():
            results[number] = hung if isinstance(hung, Hung) else RuntimeError("it was cancelled")
        else:
            results[number] = task.exception() or task.result()
    return results


def described(error: BaseException) -> str:
    return str(error) if isinstance(error, Hung) else f"{type(error).__name__}: {error}"


class Hung(KeyboardInterrupt):
    """Neither a user's `except Exception` nor asyncio's loop swallows this class."""


def _outcome(call: Callable[[], Any], seconds: float) -> Any:
    try:
        with _time_limit(seconds):
            return call()
    except (Exception, SystemExit, Hung) as error:
        return error


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """The call stays on this thread and keeps SIGALRM, since math-verify and others need both."""

    def interrupt(*_: object) -> None:
        raise Hung(f"it gave no answer within task.timeout={seconds:g} seconds")

    signal.signal(signal.SIGVTALRM, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGVTALRM))
    timer.start()
    try:
        yield
    finally:
        signal.signal(signal.SIGVTALRM, signal.SIG_IGN)
        timer.cancel()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop serves the whole run, since a user's client may be bound to it."""
    return asyncio.new_event_loop()


def _file_of(name: str) -> Path | None:
    file = name.rpartition(":")[0]
    return Path(file).expanduser() if file.endswith(".py") else None


def _named(task: Grpo) -> Iterator[tuple[str, str]]:
    for key in ("reward_funcs", "tools"):
        yield from ((key, name) for name in getattr(task, key))
    for key in ("environment", "sampler"):
        if name := getattr(task, key):
            yield key, name
