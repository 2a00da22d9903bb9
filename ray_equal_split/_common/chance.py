"""Seeded choices that stay the same in every release, since stored states rely on them."""

import hashlib

import numpy as np

_SLAB = 1 << 20  # So many numbers are hashed at a time, to bound the memory.


def random_key(*parts: object) -> int:
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "little")


def permutation(count: int, key: int) -> np.ndarray:
    """`range(count)` sorted by SplitMix64 hashes, since NumPy's streams may change."""
    bits = np.uint64(max(1, count - 1).bit_length())
    keyed = np.empty(count, np.uint64)
    for start in range(0, count, _SLAB):
        index = np.arange(start, min(count, start + _SLAB), dtype=np.uint64)
        mixed = index * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
        mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        keyed[start : start + _SLAB] = (mixed ^ mixed >> np.uint64(31)) >> bits << bits | index
    keyed.sort()
    keyed &= (np.uint64(1) << bits) - np.uint64(1)
    return keyed.view(np.int64)
