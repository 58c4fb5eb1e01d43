"""Finds the user's own modules that a file of code imports, without running any of them."""

import ast
import functools
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path


def imported_files(files: Iterable[Path]) -> tuple[Path, ...]:
    """In the order of the modules' names, so that it is the same wherever they are kept."""
    roots = [file for file in files if file.suffix == ".py" and not _is_installed(file)]
    waiting = [(file, "") for file in roots if file.is_file()]
    found: dict[str, Path] = {}
    while waiting:
        file, package = waiting.pop()
        for imported in _imported_names(file.read_bytes(), package):
            for name, spec in _specs_along(imported):
                if name not in found and spec.has_location:
                    found[name] = Path(str(spec.origin))
                    is_package = spec.submodule_search_locations is not None
                    waiting.append((found[name], name if is_package else name.rpartition(".")[0]))
    return tuple(file for _, file in sorted(found.items()) if file not in roots)


def is_library(name: str, file: Path) -> bool:
    """Whether this module is a part of Python, of Isotrain or of an installed distribution."""
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names or top.startswith("isotrain") or _is_installed(file):
        return True
    return any(metadata.distributions(name=top))


def _is_installed(file: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(file.parts))


@functools.cache
def _imported_names(source: bytes, package: str) -> frozenset[str]:
    """Imports inside functions count too. A name after `from ... import` may be a module."""
    names = set()
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # Importing it will say what is wrong.
        return frozenset()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import outside a package
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names |= {f"{base}.{alias.name}" for alias in node.names}
    return frozenset(names)


def _specs_along(name: str) -> Iterator[tuple[str, ModuleSpec]]:
    """The packages that lead to a module, and the module. A library gives none."""
    parts, folders = name.split("."), None
    for depth, part in enumerate(parts, 1):
        # With the whole dotted name, importlib would import the parent packages.
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            return
        folders = list(spec.submodule_search_locations or ())
        if is_library(name, Path(spec.origin or folders[0])):
            return
        yield ".".join(parts[:depth]), spec
