"""Bytes, counts and numbered names, as people read them."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")


def format_size(count: int) -> str:
    power = min(len(_UNITS) - 1, max(0, count.bit_length() - 1) // 10)
    if not power:
        return f"{count} B" if count else "0"
    return f"{count / 1024**power:.1f} {_UNITS[power]}"


def millions(count: int) -> str:
    return f"{count / 1e6:,.1f}M" if count >= 1e6 else f"{count:,}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def natural_order(path: PurePath) -> tuple[list[Any], str]:
    """Sort part2 before part10, on every host and in every locale."""
    parts = re.split(r"([0-9]+)", path.as_posix())  # The digits are at the odd indices.
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.as_posix()


def first_of(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
