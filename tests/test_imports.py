"""Every package that the product imports is one that installing it brings."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OURS = {"isotrain", "isotrain_plugins"}


def imported_packages():
    """Map each top-level name to a file that imports it, in a function or not."""
    found = {}
    for path in (*ROOT.glob("launcher/**/*.py"), *ROOT.glob("plugins/**/*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                found |= {alias.name.partition(".")[0]: path for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                found[node.module.partition(".")[0]] = path
    return found


def test_every_imported_package_is_declared():
    extras = PROJECT["optional-dependencies"]
    for_users = [line for name in extras.keys() - {"test", "lint"} for line in extras[name]]
    lines = [*PROJECT["dependencies"], *for_users]
    declared = {canonicalize_name(Requirement(line).name) for line in lines}
    # An extra may not be installed here, and is then known by its name alone.
    providers = {"mlflow": ["mlflow-skinny"]} | dict(packages_distributions())
    undeclared = {
        name: str(path.relative_to(ROOT))
        for name, path in imported_packages().items()
        if name not in sys.stdlib_module_names | OURS
        and declared.isdisjoint(map(canonicalize_name, providers.get(name, [name])))
    }
    assert undeclared == {}


def test_the_product_imports_no_test_library():
    assert imported_packages().keys() & {"unittest", "pytest"} == set()
