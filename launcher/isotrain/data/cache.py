"""The data cache. Each folder is named by a hash of its inputs, is built once and never changes."""

import json
import math
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import AcquireReturnProxy, FileLock, Timeout

from isotrain.support.digests import digest_of
from isotrain.support.errors import UserError, disk_advice
from isotrain.support.user_cache import user_cache

# Raise this when the stored layout changes, or when the same input would give other tokens.
FORMAT = 4

_MANIFEST = "manifest.json"
_LEASES = "leases"
_QUIET_SECONDS = 10

Facts = dict[str, Any]


def cache_root() -> Path:
    return user_cache() / "data" / f"v{FORMAT}"


class Busy(Exception):
    """Another process is building this entry."""


def cached(key: Any, build: Callable[[Path], Facts], wait: bool = True) -> tuple[Path, Facts, bool]:
    """Return the key's folder, what `build` returned for it, and whether it was there already.

    One process builds while the others wait. The folder gets its name only when it is whole, and
    the system frees the lock of a killed builder, whose partial folder the next builder removes.
    """
    folder = cache_root() / digest_of(key)
    if (facts := _read(folder)) is not None:
        return folder, facts, True
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _locked(folder, wait):
            if (facts := _read(folder)) is not None:
                return folder, facts, True
            return folder, _build(folder, build), False
    except OSError as error:
        raise UserError(
            f"Cannot write the data cache in {folder.parent}: {error.strerror or error}. "
            f"{disk_advice(error)}, or set ISOTRAIN_CACHE to another folder."
        ) from error


def _locked(folder: Path, wait: bool) -> AcquireReturnProxy:
    lock = FileLock(folder.with_suffix(".lock"))
    with suppress(Timeout):
        return lock.acquire(timeout=_QUIET_SECONDS if wait else 0)
    if not wait:
        raise Busy
    print("Waiting for another process that is preparing the same data.", file=sys.stderr)
    return lock.acquire()


def _read(folder: Path) -> Facts | None:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        sizes = manifest["sizes"]
        if all((folder / name).stat().st_size == size for name, size in sizes.items()):
            with suppress(OSError):  # Pruning takes the folder's mtime as its last use.
                os.utime(folder)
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
    for stale in (partial, folder):
        shutil.rmtree(stale, ignore_errors=True)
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


@dataclass(frozen=True)
class CacheEntry:
    folder: Path
    source: str  # as it was named when the entry was built
    bytes: int
    used: float  # when it was last looked up

    def remove(self) -> None:
        with FileLock(lock := self.folder.with_suffix(".lock")):
            shutil.rmtree(self.folder, ignore_errors=True)
            lock.unlink(missing_ok=True)


def entries() -> Iterator[CacheEntry]:
    """Entries of other cache formats are listed too, so that they can be pruned."""
    for path in cache_root().parent.glob(f"v*/*/{_MANIFEST}"):
        with suppress(OSError, ValueError, KeyError):
            manifest, used = json.loads(path.read_bytes()), path.parent.stat().st_mtime
            source = manifest["facts"].get("source", "(tables of rows)")
            yield CacheEntry(path.parent, source, sum(manifest["sizes"].values()), used)


@contextmanager
def in_use() -> Iterator[None]:
    """While this lasts, pruning spares every entry that has been opened since it began."""
    lease = cache_root().parent / _LEASES / uuid.uuid4().hex
    with ExitStack() as stack:
        with suppress(OSError):  # Preparing the data will say that the cache cannot be written.
            lease.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(lease.with_suffix(".lock")))
            lease.touch()
            stack.callback(lease.with_suffix(".lock").unlink, missing_ok=True)
            stack.callback(lease.unlink, missing_ok=True)
        yield


def in_use_since() -> float:
    """When the oldest job that is still running began. A killed job's lease is removed."""
    since = math.inf
    for lease in (cache_root().parent / _LEASES).glob("[0-9a-f]" * 32):
        with suppress(FileNotFoundError):
            began = lease.stat().st_mtime
            try:
                with FileLock(lock := lease.with_suffix(".lock"), timeout=0):
                    lease.unlink()
                    lock.unlink()
            except (Timeout, PermissionError):
                since = min(since, began)
    return since
