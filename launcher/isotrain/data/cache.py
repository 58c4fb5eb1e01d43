"""The data cache. Each folder is named by a hash of its inputs, is built once and never changes."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import AcquireReturnProxy, FileLock, Timeout

from isotrain.errors import UserError, disk_advice
from isotrain.user_cache import user_cache

# Raise this when the stored layout changes, or when the same input would give other tokens.
FORMAT = 1

_MANIFEST = "manifest.json"
_QUIET_SECONDS = 10

Facts = dict[str, Any]


def cache_root() -> Path:
    return user_cache() / "data" / f"v{FORMAT}"


def digest_of(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def cached(key: Any, build: Callable[[Path], Facts]) -> tuple[Path, Facts, bool]:
    """Return the key's folder, what `build` returned for it, and whether it was there already.

    One process builds while the others wait. The folder gets its name only when it is whole, and
    the system frees the lock of a killed builder, whose remains the next one clears.
    """
    folder = cache_root() / digest_of(key)
    if (facts := _read(folder)) is not None:
        return folder, facts, True
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            if (facts := _read(folder)) is not None:
                return folder, facts, True
            return folder, _build(folder, build), False
    except OSError as error:
        raise UserError(
            f"Cannot write the data cache in {folder.parent}: {error.strerror or error}. "
            f"{disk_advice(error)}, or set ISOTRAIN_CACHE to another folder."
        ) from error


def _locked(folder: Path) -> AcquireReturnProxy:
    lock = FileLock(folder.with_suffix(".lock"))
    with suppress(Timeout):
        return lock.acquire(timeout=_QUIET_SECONDS)
    print("Waiting for another run that is preparing the same data.", file=sys.stderr)
    return lock.acquire()


def _read(folder: Path) -> Facts | None:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        sizes = manifest["sizes"]
        if all((folder / name).stat().st_size == size for name, size in sizes.items()):
            return dict(manifest["facts"])
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


def _build(folder: Path, build: Callable[[Path], Facts]) -> Facts:
    partial = folder.with_suffix(".partial")
    for other in folder.parent.glob("*.partial"):
        if other != partial:
            with suppress(OSError), FileLock(other.with_suffix(".lock"), timeout=0):
                shutil.rmtree(other)
    for remains in (partial, folder):
        shutil.rmtree(remains, ignore_errors=True)
    partial.mkdir()
    try:
        facts = build(partial)
        sizes = {path.name: path.stat().st_size for path in partial.iterdir()}
        manifest = json.dumps({"format": FORMAT, "sizes": sizes, "facts": facts})
        (partial / _MANIFEST).write_text(manifest, encoding="utf-8")
        for path in partial.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return dict(json.loads(manifest)["facts"])
