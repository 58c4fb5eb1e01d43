"""Reads a DeepSpeed JSON file as Trainer's users keep it."""

import json
import re
from collections import Counter
from itertools import accumulate
from pathlib import Path
from typing import Any

from isotrain.config.text import MOST_DEPTH, TOO_DEEP
from isotrain.config.yaml_file import pasting_fault, read_text
from isotrain.errors import UserError

# DeepSpeed reads Hjson, so files in use have comments and trailing commas.
_STRING = r'("(?:\\.|[^"\\\n])*")'
_COMMENT = re.compile(_STRING + r"|(?://|#)[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[}\]])")


def read_deepspeed_file(name: str) -> dict[str, Any]:
    path = Path(name).expanduser()

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if twice := [key for key, times in Counter(key for key, _ in pairs).items() if times > 1]:
            raise UserError(f'{path}: "{twice[0]}" is given twice. Keep one.')
        return dict(pairs)

    text = re.sub(r"\r\n?", "\n", read_text(path))
    for pattern in (_COMMENT, _TRAILING_COMMA):
        text = pattern.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
    brackets = re.sub(r"[^][{}]", "", re.sub(_STRING, "", text))
    if max(accumulate(1 if one in "[{" else -1 for one in brackets), default=0) > MOST_DEPTH:
        raise UserError(f"{path} {TOO_DEEP}")
    try:
        settings = json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        fix = pasting_fault(text) or (
            "Check commas and quotes." if text.strip() else "It is empty."
        )
        raise UserError(f"{path}, line {error.lineno}: broken JSON: {error.msg}. {fix}") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold one JSON object, of DeepSpeed's settings.")
    return settings
