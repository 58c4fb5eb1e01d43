"""Random numbers that are pure functions of a key and a position.

Version 1. Stored runs depend on these exact values, and golden tests hold them in place, so they
use no library's generator: BLAKE2 hashes the key, and SplitMix64's finaliser mixes the counter.
"""

import hashlib
import json

import numpy as np
from numpy.typing import ArrayLike, NDArray

VERSION = 1

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_FEISTEL_ROUNDS = 8


def seed_of(*key: int | str) -> int:
    """A 63-bit number for this key."""
    text = json.dumps([part if isinstance(part, str) else int(part) for part in key])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def _mixed(counters: NDArray[np.uint64], seed: int) -> NDArray[np.uint64]:
    bits = (counters + np.uint64(1)) * _GOLDEN_GAMMA + np.uint64(seed)
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits


def hashed(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """A 64-bit hash of each word."""
    return _mixed(words, 0)


def raw(count: int, *key: int | str, start: int = 0) -> NDArray[np.uint64]:
    """`count` 64-bit words of this key's stream, from position `start`."""
    return _mixed(np.arange(start, start + count, dtype=np.uint64), seed_of(*key))


def uniform(count: int, *key: int | str, start: int = 0) -> NDArray[np.float64]:
    """Numbers strictly between 0 and 1."""
    return ((raw(count, *key, start=start) >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52


def permuted(positions: ArrayLike, size: int, *key: int | str) -> NDArray[np.int64]:
    """The values at these positions in this key's permutation of `range(size)`.

    A Feistel network permutes the next power of four, and values past `size` go through it again
    (cycle walking), so any position is computed without the others.
    """
    half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    mask = np.uint64((1 << int(half)) - 1)
    seeds = [seed_of(*key, round_) for round_ in range(_FEISTEL_ROUNDS)]
    values = np.array(positions, dtype=np.uint64, ndmin=1)
    if (values >= size).any():
        raise IndexError(f"a position is outside range({size})")
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for seed in seeds:
            left, right = right, left ^ (_mixed(right, seed) & mask)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)
