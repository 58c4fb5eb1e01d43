"""Writes a prompt as `data.prompt_format` has it."""

import re
from collections.abc import Sequence

_FIELD = re.compile(r"\{(instruction|input|system)\}")


def formatted(formats: Sequence[str], **fields: str) -> str:
    """Fill the first format whose fields all have text, or else the last."""
    complete = (text for text in formats if all(map(fields.get, _FIELD.findall(text))))
    return _FIELD.sub(lambda field: fields.get(field[1], ""), next(complete, formats[-1]))
