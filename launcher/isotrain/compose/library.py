"""Finds recipes and config groups: Isotrain's own, those that plugins bring, and the user's."""

import functools
import importlib.util
from collections.abc import Iterable
from pathlib import Path

from isotrain.config import plugin_catalog
from isotrain.config.schema import GROUPS
from isotrain.config.suggest import did_you_mean
from isotrain.config.text import read_path
from isotrain.support.errors import UserError

SUFFIXES = (".yaml", ".yml")
PARENTS = "base/"  # recipes that are only for extending


def data_folder() -> Path:
    """The folder that holds conf/ and recipes/: inside the package, or else the checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "_data" if (package / "_data").is_dir() else package.parents[1]


class Library:
    def __init__(self, user_folders: Iterable[Path] = ()) -> None:
        self.user_folders = list(user_folders)  # in the order in which they are searched

    @functools.cached_property
    def folders(self) -> dict[str, Path]:
        """Each plugin's folder, after Isotrain's. No plugin is imported to find its folder."""
        folders = {"": data_folder()}
        for name, (source, *_) in plugin_catalog.installed().items():
            top, *inner = str(source.module).partition(":")[0].strip().split(".")
            try:
                spec = importlib.util.find_spec(top)
            except (ImportError, ValueError):
                continue
            roots = spec.submodule_search_locations if spec else None
            for root in roots or ():
                if Path(root, *inner).is_dir():
                    folders.setdefault(name, Path(root, *inner))
        return folders

    @functools.cached_property
    def recipes(self) -> dict[str, Path]:
        """A plugin's recipe whose name is taken goes by PLUGIN/NAME."""
        found: dict[str, Path] = {}
        for owner, folder in self.folders.items():
            for name, path in _yaml_files(folder / "recipes").items():
                found[f"{owner}/{name}" if name in found else name] = path
        return found

    @functools.cached_property
    def installed(self) -> dict[str, dict[str, Path | None]]:
        """The choices of Isotrain's and the plugins' groups. A registered member needs no file."""
        found: dict[str, dict[str, Path | None]] = {group: {} for group in GROUPS}
        for folder in self.folders.values():
            for name, path in _yaml_files(folder / "conf").items():
                group, _, choice = name.partition("/")
                if choice and choice not in GROUPS.get(group, ()):
                    found.setdefault(group, {}).setdefault(choice, path)
        for group, members in GROUPS.items():
            found[group] = dict.fromkeys(members) | found[group]
        return found

    def groups(self) -> list[str]:
        files = [file for folder in self.user_folders for file in folder.glob("*/*.y*ml")]
        return list(dict.fromkeys([*self.installed, *sorted(file.parent.name for file in files)]))

    def choices(self, group: str) -> list[str]:
        return list(dict.fromkeys([*self.installed.get(group, ()), *self.user_choices(group)]))

    def user_choices(self, group: str) -> list[str]:
        if not group:
            return []
        return [name for folder in self.user_folders for name in _yaml_files(folder / group)]

    def find_user_file(self, name: str) -> Path | None:
        names = [name] if name.endswith(SUFFIXES) else [name + suffix for suffix in SUFFIXES]
        files = (folder / name for folder in self.user_folders for name in names)
        return next((file for file in files if file.is_file()), None)

    def find_recipe(
        self, name: str, child: Path | None = None, otherwise: Path | None = None
    ) -> Path:
        """Find the recipe that the command line names, or that the recipe `child` extends."""
        path = read_path(name)
        stem = name.removeprefix("/recipe/")
        nearby = [path]
        if child is not None:
            nearby = [child.parent / f"{stem}{suffix}" for suffix in ("", *SUFFIXES)]
            nearby += [child.parent / path, path]
            if path.suffix not in SUFFIXES:  # tiny.yaml may extend our `tiny`
                nearby = [file for file in nearby if file.suffix in SUFFIXES and file != child]
        elif name in self.recipes:
            return self.recipes[name]
        for file in nearby:
            if file.exists() and not file.is_dir():
                return file
        owner, _, short_name = stem.partition("/")
        if stem in self.recipes:
            return self.recipes[stem]
        if owner in self.folders:
            recipes = _yaml_files(self.folders[owner] / "recipes")
            if short_name in recipes:
                return recipes[short_name]
        if otherwise is not None:
            return otherwise
        files = [f"{name}{suffix}" for suffix in (*SUFFIXES, "/config.yaml")]
        meant = next((f" Did you mean {file}?" for file in files if Path(file).is_file()), None)
        names = [file.stem for folder in self.user_folders for file in folder.glob("*.y*ml")]
        advice = meant or did_you_mean(name, {*self.recipes, *names} - {name})
        raise UserError(
            f"There is no recipe or file {name}.{advice} `isotrain recipes` lists the recipes."
        )


def _yaml_files(folder: Path) -> dict[str, Path]:
    files = sorted(path for path in folder.rglob("*") if path.suffix in SUFFIXES)
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in files}
