"""Whether this user has already run the code that a run's config names. It imports no torch."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

from isotrain.config.text import read_path, read_untyped
from isotrain.config.yaml_file import read_yaml
from isotrain.support.errors import UserError
from isotrain.support.user_cache import user_cache

FLAG_HELP = "run the plugin files and the model's own code that someone else's run names"


def remember(config_file: Path) -> None:
    """Training with a config has run its code."""
    with contextlib.suppress(OSError):  # Without a cache, --trust is asked for.
        for place in code_in(read_yaml(config_file).values):
            _mark(place).parent.mkdir(parents=True, exist_ok=True)
            _mark(place).touch()


def check(config_file: Path, trusted: bool) -> None:
    """Call it before the config is loaded, since that imports its plugins."""
    named = () if trusted else code_in(read_yaml(config_file).values)
    if unknown := [place for place in named if not _mark(place).exists()]:
        raise UserError(
            f"{config_file} would run code that you have not trained with: {', '.join(unknown)}. "
            "Read it, and then add --trust."
        )


def code_in(values: dict[str, Any]) -> list[str]:
    """Plugins' files, and the models that bring code of their own."""
    plugins = _section(values, "plugins")
    names = [_section(plugins, name).get("file") for name in plugins]
    model = _section(values, "model")
    if read_untyped(model.get("trust_remote_code")) not in (None, False):
        names += [model.get(key) for key in ("name", "tokenizer", "chat_template")]
        names.append(_section(values, "task").get("teacher"))
    paths = {str(name): read_path(str(name)) for name in names if name is not None}
    return [str(path.resolve()) if os.path.lexists(path) else name for name, path in paths.items()]


def _section(values: dict[str, Any], name: str) -> dict[str, Any]:
    return section if isinstance(section := values.get(name), dict) else {}


def _mark(place: str) -> Path:
    return user_cache() / "trusted" / hashlib.sha256(os.fsencode(place)).hexdigest()
