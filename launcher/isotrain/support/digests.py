"""Digests of values and of files."""

import hashlib
import json
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from isotrain.support.errors import UserError
from isotrain.support.user_cache import user_cache

LARGE_FILE = 1 << 20  # bytes
_TICK_SECONDS = 2
_READERS = 8


def digest_of(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def file_stamp(path: Path) -> str:
    """A digest of the file's metadata. Every write changes it, since no program can set a ctime."""
    status = path.stat()
    return digest_of([path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns])


def file_digest(path: Path) -> str:
    """A large file is read once, and again only when its stamp has changed."""
    try:
        status, memo = path.stat(), user_cache() / "file-digests" / file_stamp(path)
        # A second change within the same tick of the clock would leave the stamp as it is.
        use_memo = status.st_size >= LARGE_FILE and time.time() - status.st_ctime > _TICK_SECONDS
        if use_memo and memo.is_symlink():
            return memo.readlink().name
        with path.open("rb") as file:
            digest = stream_digest(file)
    except OSError as error:
        raise UserError(f"{path}: cannot read it: {error.strerror}.") from error
    if use_memo:
        with suppress(OSError):  # Without a cache, the next start is only slower.
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.symlink_to(digest)  # Creating a link is atomic.
    return digest


def stream_digest(file: Any) -> str:
    return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def files_digest(paths: Iterable[Path]) -> str:
    with ThreadPoolExecutor(_READERS) as pool:
        return xxhash.xxh3_128_hexdigest("".join(pool.map(file_digest, paths)).encode())
