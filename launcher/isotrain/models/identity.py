"""Tells one model's files from another's."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from isotrain.config.sections.model import ModelConfig
from isotrain.models.description import ModelDescription
from isotrain.models.hub import model_file, weight_files
from isotrain.user_cache import user_cache

_SLOW_TO_READ = 2**28  # bytes
_READERS = 8


def model_digest(
    description: ModelDescription, of_weights: Callable[[ModelConfig], str] | None = None
) -> str:
    """Hashes the files, not what transformers makes of them, so that an upgrade keeps it."""
    options, tokenizer = description.options, description.tokenizer
    stored: dict[str, object] = {"model_type": description.config.model_type}
    if tokenizer is not None and (options.tokenizer or options.chat_template):
        stored["tokenizer"] = [
            tokenizer.get_vocab(),
            options.chat_template and tokenizer.chat_template,
        ]
    if options.name and (path := model_file(options, "config.json")):
        stored["config"] = json.loads(path.read_bytes())
    if options.pretrained:
        stored["weights"] = (of_weights or weights_digest)(options)
    return hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()


def weights_digest(options: ModelConfig) -> str:
    """A digest of every byte of the weights."""
    with ThreadPoolExecutor(_READERS) as pool:
        digests = "".join(pool.map(_file_digest, weight_files(options)))
    return xxhash.xxh3_128_hexdigest(digests.encode())


def _file_digest(path: Path) -> str:
    """A large file is read once, and again only when the file system says that it has changed."""
    state = path.stat()
    stamp = f"{path.resolve()} {state.st_size} {state.st_mtime_ns} {state.st_ctime_ns}"
    known = user_cache() / "digests" / xxhash.xxh3_128_hexdigest(os.fsencode(stamp))
    with contextlib.suppress(OSError):
        if digest := known.read_text():  # empty while another process writes it
            return digest
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    if state.st_size >= _SLOW_TO_READ:
        with contextlib.suppress(OSError):  # without a cache it is only slower
            known.parent.mkdir(parents=True, exist_ok=True)
            known.write_text(digest)
    return digest
