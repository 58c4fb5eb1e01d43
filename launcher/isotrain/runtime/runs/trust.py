"""Whether this user has already run the code that a run's config names. It imports no torch."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

from isotrain.config.convert import with_current_paths
from isotrain.config.schema import GROUPS
from isotrain.config.text import read_path, read_untyped
from isotrain.config.user_files import file_and_name
from isotrain.config.yaml_file import read_yaml
from isotrain.support.errors import UserError
from isotrain.support.user_cache import user_cache

FLAG_HELP = "run the plugin files and the model's own code that someone else's run names"


def remember(config_file: Path) -> None:
    """Trust the code that this config names, since training with it has already run that code."""
    with contextlib.suppress(OSError):  # Without a writable cache, the user must pass --trust.
        for source in _code_of(config_file):
            _marker_file(source).parent.mkdir(parents=True, exist_ok=True)
            _marker_file(source).touch()


def check(config_file: Path, trusted: bool, advice: str = "add --trust") -> None:
    """Refuse untrusted code. Call this before loading the config, which imports its plugins."""
    if trusted:
        return
    named = _code_of(config_file)
    if unknown := [source for source in named if not _marker_file(source).exists()]:
        raise UserError(
            f"{config_file} would run code that you have not trained with: {', '.join(unknown)}. "
            f"Read it, and then {advice}."
        )


def _code_of(config_file: Path) -> list[str]:
    return code_in(with_current_paths(read_yaml(config_file).values, config_file.parent))


def code_in(values: dict[str, Any]) -> list[str]:
    """The Python files that these values name, and models with code of their own."""
    plugins = _section(values, "plugins")
    names = [_section(plugins, name).get("file") for name in plugins]
    for section in (*GROUPS, "eval"):
        for value in (values.get(section), *_section(values, section).values()):
            texts = map(str, value if isinstance(value, list) else [value])
            names += [named[0] for text in texts if (named := file_and_name(text))]
    model = _section(values, "model")
    if read_untyped(model.get("trust_remote_code")) not in (None, False):
        names += [model.get(key) for key in ("name", "tokenizer", "chat_template")]
        names.append(_section(values, "task").get("teacher"))
    paths = {str(name): read_path(str(name)) for name in names if name is not None}
    return [str(path.resolve()) if os.path.lexists(path) else name for name, path in paths.items()]


def _section(values: dict[str, Any], name: str) -> dict[str, Any]:
    section = values.get(name)
    return section if isinstance(section, dict) else {}


def _marker_file(source: str) -> Path:
    return user_cache() / "trusted" / hashlib.sha256(os.fsencode(source)).hexdigest()
