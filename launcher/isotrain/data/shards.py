"""Divides a source into shards, each of which is tokenized into a cache entry of its own.

A shard is one large input file, or a group of small ones. A stream tokenizes pieces of its shards
with the same code. Both are passed as a `Source` with just those inputs, and are called parts.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from isotrain.data.cache import Busy, Facts, cached
from isotrain.data.encoding.vocabulary import Vocabulary
from isotrain.data.files.inputs import RecordFile, TextFile
from isotrain.data.files.megatron import TokenFile
from isotrain.data.findings import Findings, joined_facts
from isotrain.data.helpers import Helpers
from isotrain.data.images.vision import Vision
from isotrain.data.settings import DataSettings
from isotrain.data.shapes import Shape
from isotrain.data.sources import Source
from isotrain.data.store import JoinedStore, Store, StoreWriter, token_type
from isotrain.data.tokenizing import SourceTokenizer
from isotrain.support.digests import LARGE_FILE, digest_of
from isotrain.support.errors import UserError

_GROUP_BYTES = 16 * LARGE_FILE  # of small files that share a shard


@dataclass(frozen=True)
class Tokenized:
    source: Source
    store: JoinedStore
    facts: Facts  # from `Findings.as_facts`
    cached: bool

    @classmethod
    def joined(cls, source: Source, parts: Sequence["Tokenized"]) -> "Tokenized":
        if len(parts) == 1:
            return parts[0]
        inputs = tuple(file for part in parts for file in part.source.inputs)
        store = JoinedStore([store for part in parts for store in part.store.parts])
        file_counts = [len(part.store.files) for part in parts]
        facts = joined_facts([part.facts for part in parts], file_counts)
        return cls(replace(source, inputs=inputs), store, facts, all(part.cached for part in parts))

    @property
    def faults(self) -> list[str]:
        found = self.facts.get("faults", ())
        return [f"{self.store.where(file, line)}: {fault}" for file, line, fault in found]


@dataclass(frozen=True)
class Preparer:
    """All that tokenizing needs, besides the source."""

    shapes: Sequence[Shape]
    settings: DataSettings
    vocabulary: Vocabulary | None
    vision: Vision | None
    cache_key: Callable[[DataSettings], Any]  # covers the shapes, settings and vocabulary
    workers: int

    def tokenize_source(self, source: Source) -> Tokenized:
        shards = [source] if self.settings.limit else list(_shards(source))
        return Tokenized.joined(source, self.tokenize_parts(shards))

    def tokenize_parts(self, parts: Sequence[Source]) -> list[Tokenized]:
        """Each process starts on different parts, and skips those that another has locked.

        So hosts that share the cache share the work too.
        """
        count, built = min(self.workers, len(parts)), {}
        orders = [sorted(range(len(parts)), key=lambda n: (n - w) % count) for w in range(count)]

        def try_part(number: int) -> Tokenized:
            return self.tokenize_part(parts[number], wait=False, processes=self.workers // count)

        with Helpers(count - 1, try_part) as helpers:
            helpers.give(orders[1:])
            for number in orders[0]:
                with suppress(Busy):
                    built[number] = try_part(number)
            return [built.get(n) or self.tokenize_part(part) for n, part in enumerate(parts)]

    def tokenize_part(self, source: Source, wait: bool = True, processes: int = 1) -> Tokenized:
        first, settings = source.inputs[0], self.settings
        tokens, token_file = token_type(settings.vocab_size), None
        if isinstance(first, TokenFile):
            tokens, token_file = first.token_type, first.path.resolve()
        digests = [file.digest() for file in source.inputs]
        files = [(file.name, file.unit) for file in source.inputs]

        def tokenize(folder: Path, features_found: set[tuple[int, str]]) -> Findings:
            with StoreWriter(folder, tokens, decoder=settings.task.aligned) as writer:
                reader = SourceTokenizer(
                    source, self.shapes, settings, self.vocabulary, writer, self.vision
                )
                reader.encoder.features_found |= features_found
                findings = reader.run(processes)
            if reader.encoder.must_read_again:
                return tokenize(folder, reader.encoder.features_found)
            return findings

        def build(folder: Path) -> Facts:
            findings = tokenize(folder, set())
            # Tokens of other content must never be kept under this key.
            if [file.digest() for file in source.inputs] != digests:
                raise UserError(f"{source.name} changed while it was read. Run the command again.")
            return findings.as_facts() | {
                "images": _image_stamp(Store(folder, tokens, files), self.vision),
                "source": source.name,
                "following": getattr(first, "following", None),
            }

        key = ["examples", digests, source.columns, source.prefix, self.cache_key(settings)]
        # Only a finished store lists its image files, so the key cannot cover them. If they have
        # changed since the store was built, their stamp is added to the key for another try.
        while True:
            folder, facts, found = cached(key, build, wait)
            store = Store(folder, tokens, files, token_file)
            if not found or (stamp := _image_stamp(store, self.vision)) == facts.get("images"):
                return Tokenized(source, JoinedStore([store]), facts, found)
            key.append(stamp)


def _image_stamp(store: Store, vision: Vision | None) -> str | None:
    """A digest of what a store's images depend on and its key lacks. None if it has no image."""
    if not store.has_images:
        return None
    files = xxhash.xxh3_128()
    for path in store.image_paths():
        state = None
        if path.is_file():
            status = path.stat()
            state = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        files.update(str(state).encode())
    folders = [Path.cwd(), *(Path(name).absolute().parent for name, _ in store.files)]
    return digest_of([files.hexdigest(), folders, vision.identity if vision else None])


def _shards(source: Source) -> Iterator[Source]:
    """A large file is a shard. Small files share one, since each cache entry has several files."""
    group: list[Any] = []
    group_bytes = 0
    for file in source.inputs:
        size = file.path.stat().st_size if isinstance(file, TextFile | RecordFile) else 0
        if size >= LARGE_FILE or isinstance(file, TokenFile):
            size = _GROUP_BYTES  # It fills a group by itself.
        if group and group_bytes + size > _GROUP_BYTES:
            yield replace(source, inputs=tuple(group))
            group, group_bytes = [], 0
        group.append(file)
        group_bytes += max(1, size)
    yield replace(source, inputs=tuple(group))
