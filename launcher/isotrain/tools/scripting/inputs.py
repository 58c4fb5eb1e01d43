"""Writes a script's objects as files that are named by their content, and gives their overrides."""

import copy
import inspect
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isotrain.config.convert import escape
from isotrain.config.options import Member
from isotrain.config.plugins import to_plain
from isotrain.support.digests import files_digest
from isotrain.support.errors import UserError
from isotrain.tools.scripting.code import code_file
from isotrain.tools.scripting.tables import write_table

_PLAIN = (str, int, float, type(None), os.PathLike)


@dataclass(frozen=True)
class _File:
    name: str  # within the inputs' folder


class Inputs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder  # It exists once something has been written.
        self.head = ""  # the class of a given model that writes no text
        self._values: dict[str, Any] = {}

    def overrides(self, folder: Path) -> list[str]:
        """The words for the inputs in this folder, to which they may have been moved."""
        return [
            f"{key}={_spelt(value, folder, '.' not in key)}" for key, value in self._values.items()
        ]

    def add_values(self, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            if isinstance(value, Member):
                options = {f"{key}.{k}": v for k, v in to_plain(value).items() if k != "name"}
                self._values |= {key: self._code(type(value))} | options
            else:
                self._values[key] = self._with_files(value)

    def add_model(self, model: Any, tokenizer: Any) -> None:
        if isinstance(tokenizer, _PLAIN):
            self._values |= {"model.tokenizer": tokenizer} if tokenizer else {}
        if isinstance(model, _PLAIN):
            self._values |= {"model.name": model} if model else {}
            if not isinstance(tokenizer, _PLAIN):
                _save_tokenizer(tokenizer, self._new("tokenizer"))
                self._values["model.tokenizer"] = self._named("tokenizer")
            return
        if not type(model).__module__.startswith("transformers.models."):
            raise UserError(
                f"model= takes one of transformers' own models, and {type(model).__name__} is not. "
                "Merge an adapter first, and make other changes in a plugin's transform_model."
            )
        model.save_pretrained(saved := self._new("model"))
        if tokenizer is None and model.name_or_path:
            tokenizer = _own_tokenizer(model.name_or_path)
        if not isinstance(tokenizer, _PLAIN):
            _save_tokenizer(tokenizer, saved)
            self._values["model.tokenizer"] = None
        self._values |= {"model.name": self._named("model"), "model.pretrained": True}
        if frozen := [name for name, p in model.named_parameters() if not p.requires_grad]:
            self._values["model.freeze"] = frozen
        self.head = "" if model.can_generate() else type(model).__name__

    def add_data(self, data: Any, eval_data: Any) -> None:
        if data is not None:
            self._values["data.train"] = self._table(data, "data")
        if type(eval_data) is dict:
            sets = {name: self._table(table, "eval_data") for name, table in eval_data.items()}
            self._values["data.eval"] = sets
        elif eval_data is not None:
            self._values["data.eval"] = self._table(eval_data, "eval_data")

    def add_plugins(self, plugins: Any) -> None:
        """Each is a module, a class or an object with hooks, or a single hook's function."""
        named = dict(plugins) if isinstance(plugins, Mapping) else {}
        for plugin in () if named else plugins:
            if isinstance(plugin, str):
                raise UserError(f"plugins= takes objects. Add plugins.{plugin}.enabled=true.")
            name = getattr(plugin, "__name__", type(plugin).__name__).rpartition(".")[2]
            name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
            if named.setdefault(name, plugin) is not plugin:
                raise UserError(f"Two plugins are called {name}. Give a dict of them, by name.")
        for name, plugin in named.items():
            if inspect.ismodule(plugin):
                self._values[f"plugins.{name}.file"] = plugin.__file__
                continue
            variable = plugin.__name__ if inspect.isfunction(plugin) else "PLUGIN"
            self._values[f"plugins.{name}.file"] = _File(code_file(plugin, variable, self.folder))

    def _with_files(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._with_files(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._with_files(item) for item in value]
        if hasattr(value, "tolist"):  # such as one of numpy's numbers
            return value.tolist()
        return value if isinstance(value, _PLAIN) else self._code(value)

    def _code(self, value: Any) -> _File:
        named = getattr(value, "func", getattr(value, "score", value))  # a partial, or a Metric
        name = re.sub(r"\W", "", getattr(named, "__name__", type(named).__name__))
        name = "function" if name == "lambda" else name
        return _File(f"{code_file(value, name, self.folder)}:{name}")

    def _table(self, table: Any, argument: str) -> Any:
        if isinstance(table, _PLAIN):
            return table
        if isinstance(table, list) and table and all(isinstance(p, os.PathLike) for p in table):
            return table
        return self._named("data", write_table(table, self._new("data"), argument))

    def _new(self, kind: str) -> Path:
        self.folder.mkdir(exist_ok=True)
        return self.folder / kind

    def _named(self, kind: str, suffix: str = "") -> _File:
        path = self.folder / kind
        digest = files_digest(sorted(p for p in (path, *path.glob("**/*")) if p.is_file()))
        name = f"{kind}-{digest[:16]}{suffix}"
        path.replace(self.folder / name)
        return _File(name)


def _own_tokenizer(source: str) -> Any:
    from isotrain.config.sections.model import ModelConfig
    from isotrain.model.tokenizer import load_tokenizer

    return load_tokenizer(ModelConfig(source))


def _save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """A call with padding or truncation leaves those in the tokenizer, and so in its digest."""
    tokenizer = copy.deepcopy(tokenizer)
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_padding()
        backend.no_truncation()
    tokenizer.save_pretrained(folder)


def _spelt(value: Any, folder: Path, is_choice: bool = False) -> str:
    """A value as the command line has it."""
    if isinstance(value, _File):
        value = folder / value.name
    if isinstance(value, Mapping):
        pairs = (f"{json.dumps(str(key))}:{_spelt(item, folder)}" for key, item in value.items())
        return "{" + ",".join(pairs) + "}"
    if isinstance(value, list):
        return f"[{','.join(_spelt(item, folder) for item in value)}]"
    if not isinstance(value, str | os.PathLike):
        return json.dumps(value)
    text = escape(os.fsdecode(value))
    if is_choice and re.fullmatch(r"[\w./:+-]+", text):  # Hydra takes no quotes around those.
        return text
    return '"' + text.replace('"', '\\"') + '"'
