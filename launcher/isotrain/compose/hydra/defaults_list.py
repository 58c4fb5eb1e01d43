"""Has Hydra expand the defaults lists, with the command line's choices, into files and packages."""

import re
from typing import Any

from hydra._internal.config_repository import ConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.override_parser import types as grammar
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from isotrain.compose.config_files import ROOT, Files
from isotrain.compose.hydra.loader import reason
from isotrain.compose.overrides import Override
from isotrain.config.text import read_brackets, read_word
from isotrain.config.validate import show
from isotrain.support.errors import UserError

_MOST_FILES = 100
_MISPLACED = re.compile(r"Could not override '(.*)'\. No match|Multiple values for (\S+)\. ")


def expand(files: Files, choices: list[Override]) -> tuple[list[tuple[str, str]], dict[str, Any]]:
    """Return each config's path and package, weakest first, and each group's choice.

    Hydra stops at its first error, so we record the error or work around it, and try again.
    """
    added: set[str] = set()  # groups that are overridden, though no defaults list holds them
    appended: dict[str, bool] = {}  # groups whose `+` we have put on or taken off
    while True:
        overrides = [_for_hydra(choice, files, appended) for choice in choices]
        try:
            found = create_defaults_list(
                _Repository(files, added), ROOT, overrides, prepend_hydra=False, skip_missing=False
            )
        except MissingConfigException as error:
            files.refuse_missing(str(error.missing_cfg_file))
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            match = _MISPLACED.search(str(error))
            key, unused = "", False
            if match:
                key, unused = match[1] or match[2], bool(match[1])
            if unused and key not in added:
                added.add(key)
            elif key not in appended and any(choice.key == key for choice in choices):
                appended[key] = unused  # The user may type or omit the `+`: both work.
            else:
                text = files.with_file_names(reason(error))
                raise UserError(f"Hydra refuses the defaults list: {text}.") from error
        else:
            configs = [(str(entry.config_path), entry.package or "") for entry in found.defaults]
            return configs, found.overrides.known_choices


def _for_hydra(choice: Override, files: Files, appended: dict[str, bool]) -> grammar.Override:
    """The override is built and not parsed, because Hydra's grammar refuses many file names."""
    group, _, package = choice.key.partition("@")
    # An installed group's choice is merged over the earlier choices, and does not replace them.
    stacks = not files.library.user_choices(group)
    value: Any = None if choice.text is None else read_brackets(read_word(choice.text))
    if value is not None or (stacks and choice.text and group in files.library.installed):
        value = list(map(show, value)) if isinstance(value, list) else show(value)
    files.chosen_at[f"{group}/{value}"] = None, ""
    kind = grammar.OverrideType.CHANGE
    if value is None:
        kind = grammar.OverrideType.DEL
    elif appended.get(choice.key, choice.word.startswith("+")):
        kind = grammar.OverrideType.ADD
        if stacks and isinstance(value, str):
            value = [value]  # Hydra lets a group occur twice only with a list of choices.
    return grammar.Override(kind, group, grammar.ValueType.ELEMENT, value, package or None)


class _Repository(ConfigRepository):
    """Shows Hydra each file's header and defaults list."""

    def __init__(self, files: Files, added: set[str]) -> None:
        self.files, self.added = files, added
        self.sources = []
        self.loads = 0

    def group_exists(self, config_path: str) -> bool:
        return True  # `gather` passes on only the overrides that choose within a group.

    def config_exists(self, config_path: str) -> bool:
        return self.files.load(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult | None:
        self.loads += 1
        if self.loads > 2 * _MOST_FILES:  # Hydra loads a file once more for its header
            raise UserError(
                f"The `defaults` of {self.files.with_file_names(ROOT)} lead to more than"
                f" {_MOST_FILES} files, counting repeats, which is the limit. List each one once."
            )
        if (node := self.files.load(config_path)) is None:
            return None
        entries: list[Any] = self._create_defaults_list(
            config_path, OmegaConf.create(node.defaults)
        )
        for entry in entries:
            if entry.is_override() and entry.group.lstrip("/") in self.added:
                entry.override = False
        entries.sort(key=lambda entry: entry.is_override())  # Hydra wants them last
        return ConfigResult("isotrain", "", OmegaConf.create(), {"package": node.package}, entries)
