"""Reads a DeepSpeed file as DeepSpeed does: as Hjson, which also allows comments."""

from collections import Counter
from typing import Any

from isotrain.config.text import MOST_DEPTH, TOO_DEEP, read_path
from isotrain.config.yaml_file import pasting_fault, read_text
from isotrain.support.errors import UserError


class _Float(float):
    """A float that equals nothing, since Hjson turns a float that equals an int into that int.

    The int would change the hash in the name of a run's folder.
    """

    def __eq__(self, other: object) -> bool:
        return False


def read_deepspeed_file(name: str) -> dict[str, Any]:
    import hjson  # few runs need it, and a typo should not wait for it

    path = read_path(name)

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if twice := [key for key, times in Counter(key for key, _ in pairs).items() if times > 1]:
            raise UserError(f'{path}: "{twice[0]}" is given twice. Keep one.')
        return dict(pairs)

    def plain(value: Any, depth: int) -> Any:
        if depth > MOST_DEPTH:
            raise RecursionError
        if isinstance(value, dict):
            return {key: plain(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [plain(item, depth + 1) for item in value]
        if isinstance(value, str) and value.endswith(",") and f'{value}"' not in text:
            # After an unquoted word such as True, Hjson reads the rest of the line as text.
            raise UserError(f"{path}: broken JSON: {value} is no value. Check its quotes and case.")
        return float(value) if isinstance(value, _Float) else value

    text = read_text(path).replace("\r\n", "\n").replace("\r", "\n")
    try:
        settings = plain(hjson.loads(text, object_pairs_hook=unique, parse_float=_Float), 0)
    except RecursionError:
        raise UserError(f"{path} {TOO_DEEP}") from None
    except hjson.HjsonDecodeError as error:
        fix = pasting_fault(text) or "Check commas and quotes."
        raise UserError(f"{path}, line {error.lineno}: broken JSON: {error.msg}. {fix}") from None
    except (IndexError, OverflowError):  # Hjson raises these for an open ''' or a huge number
        raise UserError(f"{path}: broken JSON. Check its quotes and numbers.") from None
    if not isinstance(settings, dict) or not text.strip():
        raise UserError(f"{path} must hold one JSON object, of DeepSpeed's settings.")
    return settings
