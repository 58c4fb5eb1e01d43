"""Writes a file so that no reader sees half of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden path beside `path`. What is written there then takes its place."""
    partial = path.with_name(f".{path.name.lstrip('.')}.partial")
    yield partial
    partial.replace(path)
