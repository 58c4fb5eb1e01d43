"""Writes a function or a class of the calling script, with all that it uses, as a Python file."""

import base64
import contextlib
import dataclasses
import inspect
import io
import pkgutil
import platform
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from isotrain.config.user_modules import is_library
from isotrain.support.digests import digest_of, files_digest
from isotrain.support.errors import UserError

_TEMPLATE = '''"""{name}, as `isotrain.train` took it from a script or a notebook."""

import base64
import pickle
import sys

if sys.version_info[:2] != {version}:
    raise ImportError("this code was saved by Python {python}, and needs that version")
{name} = pickle.loads(base64.b85decode({pickled!r}))
'''


def code_file(value: Any, name: str, folder: Path) -> str:
    """Returns the file's name, which follows from the code and from the values that it reads."""
    # Unlike a pickle, this hash is the same when a cell is run again, or in another process.
    from datasets.fingerprint import Hasher

    pickler = _Pickler(pickled := io.BytesIO())
    try:
        with pickler.by_value:
            pickler.dump(value)
        digest = digest_of([name, Hasher.hash(value), files_digest(sorted(pickler.files))])
    except Exception as error:
        raise UserError(
            f"{getattr(value, '__name__', name)} cannot be sent to the ranks: {error}. Make "
            "clients, open files, locks and a GPU's tensors inside it, and not at the top of the "
            "script."
        ) from error
    folder.mkdir(exist_ok=True)
    file = folder / f"code-{digest[:16]}.py"
    fields = {"version": sys.version_info[:2], "python": platform.python_version()}
    text = _TEMPLATE.format(name=name, pickled=base64.b85encode(pickled.getvalue()), **fields)
    file.write_text(text, encoding="utf-8")
    return file.name


class _Pickler(cloudpickle.Pickler):
    """Takes along the user's own modules, which the run cannot count on finding later."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.by_value = contextlib.ExitStack()
        self.files: set[Path] = set()

    def reducer_override(self, obj: Any) -> Any:
        if obj is dataclasses.MISSING:  # A field has no default only if it holds this very object.
            return pkgutil.resolve_name, ("dataclasses:MISSING",)
        if (torch := sys.modules.get("torch")) and torch.is_tensor(obj) and not obj.is_cpu:
            raise ValueError(f"it holds a tensor on {obj.device}, and each rank has its own device")
        if not (inspect.isclass(obj) or inspect.isfunction(obj) or inspect.ismodule(obj)):
            return super().reducer_override(obj)
        module = obj if inspect.ismodule(obj) else sys.modules.get(obj.__module__)
        if module and module.__name__.startswith("isotrain.") and obj is not module:
            if obj.__name__ in sys.modules["isotrain"].__all__:  # Only that name is sure to last.
                return pkgutil.resolve_name, (f"isotrain:{obj.__name__}",)
        elif module and (file := _own_file(module)) and file not in self.files:
            self.files.add(file)
            cloudpickle.register_pickle_by_value(module)
            self.by_value.callback(cloudpickle.unregister_pickle_by_value, module)
        return super().reducer_override(obj)


def _own_file(module: ModuleType) -> Path | None:
    """The module's file, unless it is the script itself or a part of an installed package."""
    name, file = module.__name__, Path(getattr(module, "__file__", None) or "")
    return file if name != "__main__" and file.is_file() and not is_library(name, file) else None
