"""Write a plugin package to start from."""

import argparse
import keyword
import re
import shutil
import string
from pathlib import Path

from isotrain.config import plugin_catalog
from isotrain.config.plugins import PluginSections
from isotrain.support.errors import UserError

_TEMPLATES = Path(__file__).with_name("plugin_template")
_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "plugin.py": "src/$package/__init__.py",
    "recipe.yaml": "src/$package/recipes/$name-demo.yaml",
    "test.py": "tests/test_$package.py",
}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="isotrain new-plugin",
        description="Write a package to ./NAME, with options, hooks, a recipe and tests.",
    )
    parser.add_argument("name", metavar="NAME", help="its name, as in plugins.NAME.enabled=true")
    name = parser.parse_args(arguments).name
    _check(name)
    fields = {
        "name": name,
        "package": f"isotrain_{name.replace('-', '_')}",
        "section": f'plugins["{name}"]' if _needs_brackets(name) else f"plugins.{name}",
        "api": str(plugin_catalog.API_VERSION),
    }
    _write(Path(name), fields)
    print(
        f"Wrote ./{name}. Install it, test it and train with it:\n"
        f"  pip install -e './{name}[test]'\n"
        f"  pytest {name}\n"
        f"  isotrain train recipe={name}-demo"
    )
    return 0


def _needs_brackets(name: str) -> bool:
    return not name.isidentifier() or keyword.iskeyword(name) or hasattr(PluginSections, name)


def _check(name: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*", name):
        raise UserError(
            f"{name!r} cannot name a plugin. Start with a letter, and use lower-case letters and"
            " digits, joined by _ or -."
        )
    claims = plugin_catalog.installed().get(name)
    if claims or name == "plugins":  # isotrain_plugins is the built-in plugins' package
        owner = claims[0].distribution if claims else "isotrain"
        raise UserError(f"The name {name} is taken by the package {owner}. Choose another.")
    folder = Path(name)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"./{name} already exists. Nothing was changed. Choose another name.")


def _write(folder: Path, fields: dict[str, str]) -> None:
    existed = folder.exists()
    try:
        for template, target in _FILES.items():
            path = folder / string.Template(target).substitute(fields)
            text = (_TEMPLATES / f"{template}.in").read_text(encoding="utf-8")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(string.Template(text).substitute(fields), encoding="utf-8")
    except OSError as error:
        if not existed:
            shutil.rmtree(folder, ignore_errors=True)
        raise UserError(f"Cannot write ./{folder}: {error.strerror}. Try another folder.") from None
