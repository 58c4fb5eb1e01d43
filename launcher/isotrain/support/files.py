"""Writes a file so that no reader sees half of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden path beside `path`, and renames that file to `path` at the end."""
    partial = path.with_name(f".{path.name.lstrip('.')}.partial")
    yield partial
    partial.replace(path)
