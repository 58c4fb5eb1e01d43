"""The rules between the core and its plugins that import-linter cannot see."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import isotrain

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
BUILT_IN = PROJECT["entry-points"]["isotrain"]
TASKS = PROJECT["entry-points"]["isotrain.task"]
MEMBERS_OF_PLUGINS = [
    value
    for name, group in PROJECT["entry-points"].items()
    for value in group.values()
    if name != "isotrain" and value.startswith("isotrain_plugins.")
]


def nodes(folder, kind):
    for path in sorted((ROOT / folder).rglob("*.py")):
        yield from ((path, n) for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, kind))


def test_each_plugin_folder_has_its_entry_point():
    folders = {path.parent.name for path in ROOT.glob("plugins/isotrain_plugins/*/__init__.py")}
    folders -= {re.split("[.:]", value)[1] for value in MEMBERS_OF_PLUGINS}
    assert {name: f"isotrain_plugins.{name}" for name in folders} == BUILT_IN


def core_files_with(pattern):
    files = sorted((ROOT / "launcher").rglob("*.py"))
    return {path.name for path in files if re.search(pattern, path.read_text())}


def test_the_core_names_no_plugin():
    """Not in a key, an identifier or a comment. Some names are also plain words or libraries."""
    names = "|".join(BUILT_IN.keys() - {"samples", "recompute", "int8", "liger", "mlflow"})
    naming = rf"plugins\.({'|'.join(BUILT_IN)})\b|isotrain_plugins|(?<![a-z])({names})(?![a-z])"
    assert core_files_with(naming) == {
        "migration.py",  # It knows the keys of a stored format, which can no longer change.
        "keyed.py",  # These two know the attributes of PEFT's layers, whoever adds those.
        "tensor_parallel.py",
        "new_plugin.py",  # It keeps a new package from taking the built-in ones' name.
        "train.py",  # Its help shows a recipe.
    }


@pytest.mark.parametrize(
    "feature", [r"[Tt]eacher", r"(train|self)\.exact\b|Exact[A-Z]|_exactly|[Ee]xact (mode|run)"]
)
def test_a_feature_is_known_to_few_files(feature):
    assert 0 < len(core_files_with(feature)) <= 12


def test_plugins_use_only_exported_names():
    imports = [node for _, node in nodes("plugins", ast.ImportFrom) if node.module == "isotrain"]
    used = {alias.name for node in imports for alias in node.names}
    assert "hookimpl" in used and used <= set(isotrain.__all__)


def test_every_exported_name_loads():
    assert all(getattr(isotrain, name) is not None for name in isotrain.__all__)


def test_the_launcher_and_the_plugins_options_import_no_torch():
    modules = ["isotrain.flow", "isotrain.runtime.job", *BUILT_IN.values()]
    modules += [value.partition(":")[0] for value in (*TASKS.values(), *MEMBERS_OF_PLUGINS)]
    check = f"import sys, {', '.join(modules)}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "False\n"


def test_plugins_read_no_other_plugins_options():
    """A message may still advise the user to turn another one on."""
    kinds = ast.Attribute | ast.Subscript
    for name in BUILT_IN:
        others = "|".join(other for other in BUILT_IN if other != name)
        reading = re.compile(rf"plugins(\.|\[')({others})\b")
        found = [ast.unparse(node) for _, node in nodes(f"plugins/isotrain_plugins/{name}", kinds)]
        assert [text for text in found if reading.search(text) and " " not in text] == []
