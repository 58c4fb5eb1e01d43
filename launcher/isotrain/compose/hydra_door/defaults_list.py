"""Has Hydra expand the defaults lists, with the command line's choices, into files and packages."""

import re
from dataclasses import replace
from typing import Any

from hydra._internal.config_repository import ConfigRepository
from hydra._internal.defaults_list import DefaultsList, create_defaults_list
from hydra.core.override_parser.types import Override, OverrideType, ValueType
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from isotrain.compose.files import ROOT, Choice, Files
from isotrain.compose.hydra_door.loader import reason
from isotrain.errors import UserError

_MOST_FILES = 100
_MISPLACED = re.compile(r"Could not override '(.*)'\. No match|Multiple values for (\S+)\. ")


def expand(files: Files, choices: list[Choice]) -> tuple[list[tuple[str, str]], dict[str, Any]]:
    """Return each config's path and package, weakest first, and each group's choice.

    Hydra stops at its first complaint, so we note it or mend it, and ask again.
    """
    added: set[str] = set()  # groups that are overridden, though no defaults list holds them
    turned: set[str] = set()  # groups whose `+` we have put on or taken off
    while True:
        overrides = [_override(choice) for choice in choices]
        try:
            found = _Repository(files, added).expand(overrides)
        except MissingConfigException as error:
            files.refuse_missing(str(error.missing_cfg_file))
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            match = _MISPLACED.search(str(error))
            key, unused = (match[1] or match[2], bool(match[1])) if match else ("", False)
            if unused and key not in added:
                added.add(key)
            elif key not in turned and any(choice.key == key for choice in choices):
                # The command line's `+` is never needed, and never in the way.
                turned.add(key)
                choices = [replace(c, appends=unused) if c.key == key else c for c in choices]
            else:
                text = files.with_file_names(reason(error))
                raise UserError(f"Hydra refuses the defaults list: {text}.") from error
        else:
            configs = [(str(one.config_path), one.package or "") for one in found.defaults]
            return configs, found.overrides.known_choices


def _override(choice: Choice) -> Override:
    """It is built and not parsed, because Hydra's grammar refuses many file names."""
    group, _, package = choice.key.partition("@")
    kind, value = OverrideType.CHANGE, choice.value
    if value is None:
        kind = OverrideType.DEL
    elif choice.appends:
        # Hydra lets a group occur twice only with a list of choices.
        kind, value = OverrideType.ADD, [value] if choice.stacks and type(value) is str else value
    typed: Any = value
    return Override(kind, group, ValueType.ELEMENT, typed, package or None)


class _Repository(ConfigRepository):
    """Shows Hydra each file's header and defaults list."""

    def __init__(self, files: Files, added: set[str]) -> None:
        self.files, self.added = files, added
        self.sources = []
        self.loads = 0

    def expand(self, overrides: list[Override]) -> DefaultsList:
        return create_defaults_list(self, ROOT, overrides, prepend_hydra=False, skip_missing=False)

    def group_exists(self, config_path: str) -> bool:
        return True  # only choices of groups get here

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
