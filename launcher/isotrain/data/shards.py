"""Divides a source into shards, each of which is tokenized and cached alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from isotrain.data.cache import Busy, Facts, cached
from isotrain.data.encoding.vocabulary import Vocabulary
from isotrain.data.files.inputs import RecordFile, TextFile
from isotrain.data.files.megatron import TokenFile
from isotrain.data.findings import Findings, joined_facts
from isotrain.data.helpers import Helpers
from isotrain.data.images.cache_stamp import image_stamp
from isotrain.data.images.vision import Vision
from isotrain.data.settings import DataSettings
from isotrain.data.shapes import Shape
from isotrain.data.sources import Source
from isotrain.data.store import AnyStore, JoinedStore, Store, StoreWriter, token_type
from isotrain.data.tokenizing import SourceTokenizer
from isotrain.support.digests import LARGE_FILE
from isotrain.support.errors import UserError

_GROUP_BYTES = 16 * LARGE_FILE  # of small files that share a shard


@dataclass(frozen=True)
class Tokenized:
    source: Source
    store: AnyStore
    facts: Facts  # from `Findings.as_facts`
    cached: bool

    @classmethod
    def joined(cls, source: Source, shards: Sequence["Tokenized"]) -> "Tokenized":
        if len(shards) == 1:
            return shards[0]
        source = replace(source, inputs=tuple(f for one in shards for f in one.source.inputs))
        stores = [one.store for one in shards if isinstance(one.store, Store)]
        facts = joined_facts([one.facts for one in shards], [len(one.files) for one in stores])
        return cls(source, JoinedStore(stores), facts, all(one.cached for one in shards))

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
    recipe: Callable[[DataSettings], Any]  # the part of a cache key that stands for all these
    workers: int

    def whole(self, source: Source) -> Tokenized:
        shards = [source] if self.settings.limit else list(_shards(source))
        return Tokenized.joined(source, self.several(shards))

    def several(self, shards: Sequence[Source]) -> list[Tokenized]:
        """Each process starts on shards of its own, and passes over those that another has locked.

        So hosts that share the cache share the work too.
        """
        count, built = min(self.workers, len(shards)), {}
        orders = [sorted(range(len(shards)), key=lambda n: (n - w) % count) for w in range(count)]
        with Helpers(count - 1, lambda number: self.shard(shards[number], wait=False)) as helpers:
            helpers.give(orders[1:])
            for number in orders[0]:
                with suppress(Busy):
                    built[number] = self.shard(shards[number], wait=False)
            return [built.get(number) or self.shard(one) for number, one in enumerate(shards)]

    def shard(self, source: Source, wait: bool = True) -> Tokenized:
        first, settings = source.inputs[0], self.settings
        tokens, outside = token_type(settings.vocab_size), None
        if isinstance(first, TokenFile):
            tokens, outside = first.token_type, first.path.resolve()
        digests = [file.digest() for file in source.inputs]
        files = [(file.name, file.unit) for file in source.inputs]

        def tokenize(folder: Path, found_in_files: set[tuple[int, str]]) -> Findings:
            with StoreWriter(folder, tokens, decoder=settings.task.aligned) as writer:
                reader = SourceTokenizer(
                    source, self.shapes, settings, self.vocabulary, writer, self.vision
                )
                reader.encoder.found_in_files |= found_in_files
                findings = reader.run()
            again = reader.encoder.must_read_again
            return tokenize(folder, reader.encoder.found_in_files) if again else findings

        def build(folder: Path) -> Facts:
            findings = tokenize(folder, set())
            # Tokens of other content must never be kept under this key.
            if [file.digest() for file in source.inputs] != digests:
                raise UserError(f"{source.name} changed while it was read. Run the command again.")
            return findings.as_facts() | {
                "images": image_stamp(Store(folder, tokens, files), self.vision),
                "source": source.name,
                "following": getattr(first, "following", None),
            }

        key = ["examples", digests, source.columns, source.prefix, self.recipe(settings)]
        while True:  # Only a store tells which images count, so a stale one leads to the next key.
            folder, facts, found = cached(key, build, wait)
            store = Store(folder, tokens, files, outside)
            if not found or (stamp := image_stamp(store, self.vision)) == facts.get("images"):
                return Tokenized(source, store, facts, found)
            key.append(stamp)


def _shards(source: Source) -> Iterator[Source]:
    """A large file stands alone. Small ones go together, since each entry costs some files."""
    group: list[Any] = []
    held = 0
    for file in source.inputs:
        size = file.path.stat().st_size if isinstance(file, TextFile | RecordFile) else 0
        size = _GROUP_BYTES if size >= LARGE_FILE or isinstance(file, TokenFile) else size
        if group and held + size > _GROUP_BYTES:
            yield replace(source, inputs=tuple(group))
            group, held = [], 0
        group.append(file)
        held += max(1, size)
    yield replace(source, inputs=tuple(group))
