"""Records the content of a stream's shards, so that a resume notices one that has changed.

A small corpus is hashed whole before the start. In a large one, a shard is hashed in the background
once the run opens it. A change to a shard that is still unopened does no harm.
"""

import queue
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from isotrain.data.sources import Source
from isotrain.support.errors import UserError

Entries = dict[str, list[str | None]]  # by "SOURCE/SHARD": its stamp, and its digest if known


class ShardLog:
    def __init__(self, sources: Sequence[Source], stored: Entries) -> None:
        self._shards = _shards_by_key(sources)
        self._entries: Entries = {}
        self._waiting: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._hasher = threading.Thread(target=self._hash_waiting, daemon=True)
        for key, shard in self._shards.items():
            # The launcher has checked the stored digests, so they hold for the current stamps.
            if digest := shard.content or stored.get(key, [None, None])[1]:
                self._entries[key] = [shard.stamp, digest]
            elif key in stored:
                self._add(key)

    def opened(self, source: int, shard: int) -> None:
        if (key := f"{source}/{shard}") not in self._entries:
            self._add(key)
        if not self._hasher.ident:  # The stream's helpers are forked before this thread starts.
            self._hasher.start()

    def state(self) -> Entries:
        return dict(self._entries)

    def _add(self, key: str) -> None:
        shard = self._shards[key]
        self._entries[key] = [shard.stamp, None]
        if not shard.has_checksum:  # Otherwise the stamp stands for the content.
            self._waiting.put(key)

    def _hash_waiting(self) -> None:
        while key := self._waiting.get():
            shard = self._shards[key]
            with suppress(UserError):  # The stream's own read will meet the fault and report it.
                self._entries[key] = [shard.stamp, shard.read_digest()]


def changed_shards(sources: Sequence[Source], stored: Entries) -> list[str]:
    """A shard whose stamp differs is hashed. Without a stored digest, it counts as changed."""
    changed = []
    for key, shard in _shards_by_key(sources).items():
        stamp, digest = stored.get(key, [shard.stamp, None])
        if stamp == shard.stamp:
            continue
        if not digest or digest != (shard.content or shard.read_digest()):
            changed.append(shard.name)
    return changed


def _shards_by_key(sources: Sequence[Source]) -> dict[str, Any]:
    return {
        f"{number}/{place}": shard
        for number, source in enumerate(sources)
        for place, shard in enumerate(source.inputs)
    }
