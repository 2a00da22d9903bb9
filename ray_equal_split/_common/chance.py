"""Hashes and seeded choices. Stored states rely on them, so they never change."""

import hashlib

import numpy as np

_SLAB = 1 << 20  # So many numbers are hashed at a time, to bound the memory.


def digest(data: bytes | str) -> bytes:
    """The first half of a SHA-256."""
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).digest()[:16]


def hex_digest(data: bytes | str, digits: int = 16) -> str:
    return digest(data).hex()[:digits]


def random_key(*parts: object) -> int:
    return int.from_bytes(digest("/".join(map(str, parts)))[:8], "little")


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
