"""Turns a command line into layers of settings, in the order that Hydra gives the files."""

import contextlib
import importlib.resources
import shlex
from collections.abc import Iterator
from pathlib import Path

from isotrain.compose.config_files import OPEN, ROOT, Files
from isotrain.compose.layers import Author, Layers, Setting, leaves
from isotrain.compose.library import Library, data_folder
from isotrain.compose.overrides import CONFIG_DIR, CONFIG_NAME, Override, parse_override
from isotrain.config.keys import core_keys
from isotrain.config.schema import GROUPS
from isotrain.config.suggest import one_of
from isotrain.config.text import read_brackets, read_path, read_word
from isotrain.config.user_files import file_and_name
from isotrain.config.validate import Problem, show
from isotrain.config.yaml_file import KeyPath
from isotrain.runtime.runs import trust
from isotrain.runtime.runs.folder import CONFIG
from isotrain.support.errors import UserError

DEFAULT_RECIPE = "tiny"
_SEARCH_PATH = ("hydra", "searchpath")


def gather(arguments: list[str], messages: list[str]) -> Layers:
    """Mistakes go to `messages`, and the valid settings are still gathered."""
    overrides: list[Override] = []
    for word in arguments:
        with _collecting_errors(messages):
            overrides.append(parse_override(word))
    layers = Layers(typed=[override for override in overrides if override.is_for_job])
    with _collecting_errors(messages):
        _open_recipe(overrides, layers)
    files = Files(layers.library, layers.recipe, messages)
    recipe_keys = ("recipe", CONFIG_NAME, CONFIG_DIR)
    remaining = [o for o in overrides if not o.for_hydra and o.key not in recipe_keys]
    with _collecting_errors(messages):
        _extend_search_path(remaining, files, layers)
    choices = [override for override in remaining if _is_choice(override, layers.library)]
    with _collecting_errors(messages):
        _add_files(choices, files, layers)
    _add_typed([o for o in remaining if o not in choices], layers, messages)
    layers.remove(_SEARCH_PATH)
    layers.hydra += [override.word for override in overrides if override.for_hydra]
    return layers


@contextlib.contextmanager
def _collecting_errors(messages: list[str]) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        messages += error.messages


def _open_recipe(overrides: list[Override], layers: Layers) -> None:
    library = layers.library
    library.user_folders += [_folder(o.word, str(o.text)) for o in overrides if o.key == CONFIG_DIR]
    named = [override for override in overrides if override.key in ("recipe", CONFIG_NAME)]
    if len({override.text for override in named}) > 1:
        raise UserError(
            "recipe= or --config-name is given more than once. To combine recipes, list them under"
            " `defaults:` in a recipe of your own."
        )
    typed = {override.key: override.text for override in overrides}
    if not named and (parent := read_word(typed.get("run.branch_from") or "")):
        layers.recipe = _recipe_of_branch(read_path(parent), read_word(typed.get("run.dir") or ""))
    elif not named:
        layers.recipe = library.find_user_file("config")
        if layers.recipe is None and not any(_names_model(o, library) for o in overrides):
            layers.recipe = library.recipes[DEFAULT_RECIPE]
    elif named[0].text is not None and (name := read_word(named[0].text)) is not None:
        usual = [Path("conf"), Path()] if named[0].key == CONFIG_NAME else []
        in_folders = Library(library.user_folders or usual).find_user_file(name)
        layers.recipe = in_folders or library.find_recipe(name)
    if layers.recipe and layers.recipe not in library.recipes.values():
        library.user_folders.insert(0, layers.recipe.parent)


def _recipe_of_branch(parent: Path, own_folder: str | None) -> Path:
    """The parent's config, or once the parent is deleted, the branch's own."""
    for folder in (parent, read_path(own_folder) if own_folder else parent):
        if (recipe := folder / CONFIG).is_file():
            trust.check(recipe, False, f"add recipe={shlex.quote(str(recipe))}")
            return recipe
    raise UserError(
        f"run.branch_from={parent} is not a run folder: it has no config.yaml. To resume a branch "
        "whose parent is gone, add the branch's run.dir."
    )


def _names_model(override: Override, library: Library) -> bool:
    if override.key == "model" and library.user_choices("model"):
        return True
    return any(path == ("model", "name") and s.value is not None for path, s in _typed(override))


def _folder(where: str, name: str) -> Path:
    try:
        if name.startswith("pkg://"):
            package = name.removeprefix("pkg://").replace("/", ".").strip(".")
            name = str(importlib.resources.files(package).joinpath("_")).removesuffix("_")
    except (ImportError, TypeError, ValueError) as error:
        raise UserError(f"{where}: {error}. Install the package, or use file://FOLDER.") from None
    if not (folder := read_path(name.removeprefix("file://"))).is_dir():
        raise UserError(f"{where}: there is no folder {folder}. Check the path.")
    return folder


def _extend_search_path(overrides: list[Override], files: Files, layers: Layers) -> None:
    """As in Hydra, the command line's `hydra.searchpath` replaces that of the recipe."""
    given = _settings_in(layers.recipe, (), files) if layers.recipe else {}
    given |= dict(pair for o in overrides if o.key == "hydra.searchpath" for pair in _typed(o))
    if _SEARCH_PATH not in given:
        return
    names = read_brackets(given[_SEARCH_PATH].value)
    if "${" in show(names):
        from isotrain.compose.hydra.interpolation import resolve

        problems: list[Problem] = []
        alone = Layers({("searchpath",): Setting(names, "", "recipe")})
        names = resolve(alone, alone.values, problems).get("searchpath")
        if problems:
            raise UserError(*(f"hydra.{problem.text}" for problem in problems))
    if not isinstance(names, list):
        raise UserError(f"hydra.searchpath={show(names)} is not a list. Use [file://FOLDER].")
    layers.library.user_folders += [_folder("hydra.searchpath", show(name)) for name in names]


def _is_choice(override: Override, library: Library) -> bool:
    group = override.key.partition("@")[0]
    text = override.text or ""
    if "." in group or text.startswith("{") or file_and_name(read_word(text) or ""):
        return False
    is_installed = group in library.installed and override.text is not None
    return is_installed or "@" in override.key or bool(library.user_choices(group))


def _add_files(choices: list[Override], files: Files, layers: Layers) -> None:
    configs, root = [(ROOT, "")], files.load(ROOT)
    # Hydra is slow to import, so a typo waits for it only if there is a list to expand.
    if choices or (root and (root.defaults[1:] or root.package)):
        from isotrain.compose.hydra.defaults_list import expand

        # The user's groups go first, so that `optimizer=sgd` overrides an experiment's choice.
        first = [o for o in choices if layers.library.user_choices(o.key.partition("@")[0])]
        configs, layers.choices = expand(files, first + [o for o in choices if o not in first])
    open_keys = [key for key, choice in layers.choices.items() if choice == OPEN]
    for key in open_keys:
        options = one_of(layers.library.choices(key.partition("@")[0]))
        files.messages.append(f"{key} is left open by the recipe. Add {key}=CHOICE, of {options}.")
    for path, package in configs:
        node, under = files.nodes[path], tuple(filter(None, package.split(".")))
        group, _, name = path.partition("/")
        if name in layers.library.installed.get(group, ()):
            layers.choices[group] = name
        if name in GROUPS.get(group, ()) and (under or not (node and node.file)):
            file, where = files.chosen_at.get(path, (layers.recipe, ""))
            layers.add([((*under, "name"), Setting(name, where, _author(file)))])
        if node and node.file:
            settings = _settings_in(node.file, under, files)
            if _SEARCH_PATH in settings and path != ROOT:
                where = settings[_SEARCH_PATH].where
                files.messages.append(f"{where}: move hydra.searchpath to the recipe that you run.")
            layers.add(list(settings.items()))
            layers.hydra += node.hydra


def _settings_in(file: Path, under: KeyPath, files: Files) -> dict[KeyPath, Setting]:
    document, author = files.read(file), _author(file)
    values = {key: value for key, value in document.values.items() if key != "defaults"}
    settings: dict[KeyPath, Setting] = {}
    for path, written, value in leaves(under, values):
        line = document.lines.get(written)
        where = f"{file}, line {line}" if line else str(file)
        if path == ("recipe",):
            files.messages.append(f"{where}: to extend it, write `defaults: [{show(value)}]`.")
        elif path in settings:
            files.messages.append(f"{where}: {'.'.join(path)} is given twice. Keep one.")
        else:
            settings[path] = Setting(value, where, author)
    return settings


def _author(file: Path | None) -> Author:
    if file is None:
        return "command line"
    return "default" if file.is_relative_to(data_folder() / "recipes") else "recipe"


def _typed(override: Override) -> list[tuple[KeyPath, Setting]]:
    if override.text is None:
        return []
    found = leaves(tuple(override.key.split(".")), read_word(override.text))
    return [(path, Setting(value, "", "command line")) for path, _, value in found]


def _add_typed(overrides: list[Override], layers: Layers, messages: list[str]) -> None:
    pending: list[tuple[KeyPath, Setting]] = []
    for override in overrides:
        path = tuple(override.key.split("."))
        if override.text is None:
            pending = [(other, s) for other, s in pending if other[: len(path)] != path]
            if not layers.is_set(path) and override.key not in core_keys():
                messages.append(f"{override.word}: {override.key} is not set. Check it.")
            layers.remove(path)
        pending += _typed(override)
    layers.add(pending)
