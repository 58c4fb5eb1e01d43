"""Bytes and counts, as people read them."""

from collections.abc import Sequence

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")


def size(count: int) -> str:
    power = min(len(_UNITS) - 1, max(0, count.bit_length() - 1) // 10)
    if not power:
        return f"{count} B" if count else "0"
    return f"{count / 1024**power:.1f} {_UNITS[power]}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_of(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
