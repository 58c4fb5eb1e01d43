"""The rules between the core and its plugins that import-linter cannot see."""

import ast
import inspect
import re
import subprocess
import sys
import tomllib
from pathlib import Path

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


def test_the_core_names_no_plugin():
    names = "|".join(BUILT_IN)
    naming = re.compile(rf"\bplugins\.({names})\b|isotrain_plugins")
    texts = [(path, node.value) for path, node in nodes("launcher", ast.Constant)]
    texts += [(path, ast.unparse(node)) for path, node in nodes("launcher", ast.Attribute)]
    named = [(path.name, text) for path, text in texts if naming.search(str(text))]
    # The migration knows the plugins' keys of a stored format, which can no longer change.
    assert [one for one in named if one[0] != "migration.py"] == []


def test_plugins_use_only_exported_names():
    imports = [node for _, node in nodes("plugins", ast.ImportFrom) if node.module == "isotrain"]
    used = {alias.name for node in imports for alias in node.names}
    assert "hookimpl" in used and used <= set(isotrain.__all__)


def test_every_exported_name_loads():
    assert all(getattr(isotrain, name) is not None for name in isotrain.__all__)


def test_type_checkers_see_the_exported_names():
    module = ast.parse(inspect.getsource(isotrain))
    (typed,) = (node.body for node in module.body if isinstance(node, ast.If))
    assert {alias.asname for node in typed for alias in node.names} == set(isotrain.__all__)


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
