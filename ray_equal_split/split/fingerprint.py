"""A running hash of sampled rows, which tells one stream from another.

Which rows are sampled, and how they are encoded, is part of the stored state format.
"""

import datetime
import decimal
import hashlib
import json
from bisect import bisect_left
from typing import Any

import ray
from ray.data.block import BlockAccessor

from .._ray import Block


class Fingerprint:
    """Samples each of the first 32 rows, then rows 3% apart: 600 rows of a billion."""

    def __init__(self) -> None:
        self._seen = self._next = 0
        self._samples: list[int] = []
        self._hashes: list[
            tuple[Any, int]
        ] = []  # For each sample: a task, and a place in its result.

    def add(self, block: Block) -> None:
        rows = []
        while self._next < self._seen + block.rows:
            rows.append(self._next - self._seen)
            self._samples.append(self._next)
            self._next += 1 + self._next // 32
        self._seen += block.rows
        if rows:
            # Each task waits for the last, so they need one worker, and no CPU of the cluster's.
            task = _hash_rows.remote(self._hashes[-1][0] if self._hashes else [""], block.ref, rows)
            self._hashes += ((task, place) for place in range(len(rows)))

    async def before(self, row: int) -> str:
        if not (count := bisect_left(self._samples, row)):
            return ""
        task, place = self._hashes[count - 1]
        return (await task)[place]


def hash_rows(earlier: list[str], block: Any, rows: list[int]) -> list[str]:
    hashes = earlier[-1:]
    sample: Any = BlockAccessor.for_block(BlockAccessor.for_block(block).take(rows))
    for row in sample.iter_rows(public_row_format=True):
        text = hashes[-1] + json.dumps(dict(row), sort_keys=True, default=_plain)
        hashes.append(hashlib.sha256(text.encode()).hexdigest()[:16])
    return hashes[1:]


_hash_rows = ray.remote(num_cpus=0)(hash_rows)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal):
        return str(value)
    return type(value).__name__  # Its repr may hold an address, which differs from run to run.
