"""Reads the command line's `key=value` words."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from isotrain.config.suggest import OTHER_NAMES
from isotrain.support.errors import UserError

CONFIG_DIR, CONFIG_NAME = "--config-dir", "--config-name"
_KEY = r"[\w$][\w$-]*(?:[./][\w$*-]+)*(?:@[\w.-]+)?"
_OVERRIDE = re.compile(rf"(\+\+|\+|~)?({_KEY}|{CONFIG_DIR}|{CONFIG_NAME})(?:=(.*))?", re.DOTALL)


@dataclass(frozen=True)
class Override:
    word: str  # as typed
    key: str
    text: str | None  # None: `~key`, which goes back to the default

    @property
    def is_for_job(self) -> bool:
        """Whether this is neither a flag nor one of Hydra's own settings."""
        return not self.key.startswith(("hydra.", "hydra/", "--"))

    @property
    def for_hydra(self) -> bool:
        """Whether Hydra parses this override. Isotrain reads paths, to keep them as typed."""
        is_path = self.key in ("hydra.searchpath", "hydra.sweep.dir", "hydra.sweep.subdir")
        return self.key.startswith(("hydra.", "hydra/")) and not is_path


def texts_of(words: Sequence[str]) -> dict[str, str | None]:
    return {override.key: override.text for override in map(parse_override, words)}


def parse_override(word: str) -> Override:
    match = _OVERRIDE.fullmatch(word)
    if match and (match[1] == "~" or match[3] is not None):
        return Override(word, match[2], None if match[1] == "~" else match[3])
    if word.startswith("-"):
        name = word.lstrip("-").partition("=")[0].replace("-", "_")
        is_key = "." in name or name == "recipe"
        key = OTHER_NAMES.get(name, name if is_key else "key")
        raise UserError(f"{word} is not a flag of this command. Write settings as {key}=VALUE.")
    if word.endswith((".yaml", ".yml")):
        raise UserError(f"{word} is not a key=value setting. Did you mean recipe={word}?")
    raise UserError(f"{word!r} is not a key=value setting. Leave no space around the `=`.")
