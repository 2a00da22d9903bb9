"""Hashes a chunk for a state, so that a resume can tell whether it comes out the same again."""

import hashlib
import json
import zlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._common.arrow import lengths_of, take_rows, values_of, without_nulls
from ..._common.names import PROVENANCE
from ..._common.runs import ceil_div
from ..._common.seekable import ChunkSummary
from ..formats.sizes import has_tokens

_SUMMARY_ROWS, _FEW_ROWS = 64, 16
_NOTE = b"ray_equal_split"  # The key of a chunk's note, in the metadata of its first block.


def note_on(lengths: Sequence[np.ndarray]) -> dict[bytes, bytes]:
    """How many rows are shuffled together, and a checksum of their `lengths`."""
    checksum = 0
    for own in lengths:
        checksum = zlib.crc32(own.astype("<i8").data, checksum)
    return {_NOTE: b"%d %08x" % (sum(map(len, lengths)), checksum)}


def summarize(column: str, block: pa.Table) -> ChunkSummary:
    """A chunk by its first block. It ignores where the files lie, and other sources' types."""
    rows, checksum = block.schema.metadata[_NOTE].decode().split()
    return ChunkSummary(int(rows), checksum, _digest(column, block))


def order_digest(tables: Sequence[pa.Table]) -> bytes:
    """Tells rows from the same ones in another order, by their count and a few of each table."""
    digest = hashlib.sha256()
    for table in tables:
        rows = take_rows(table, np.arange(0, len(table), ceil_div(len(table), _FEW_ROWS) or 1))
        digest.update(b"%d %b" % (len(table), repr(rows.to_pylist()).encode()))
    return digest.digest()


def _digest(column: str, block: pa.Table) -> str:
    digest = hashlib.sha256(b"%d" % len(block))
    if has_tokens(block.schema, column):
        digest.update(lengths_of(block[column]).astype("<i8").data)
        digest.update(pc.cast(values_of(block[column]), pa.int64()).to_numpy().astype("<i8").data)
    else:
        block = block.select([name for name in block.column_names if name not in PROVENANCE])
        rows = take_rows(block, np.arange(0, len(block), ceil_div(len(block), _SUMMARY_ROWS) or 1))
        text = json.dumps(without_nulls(rows.to_pylist()), sort_keys=True, default=str)
        digest.update(text.encode())
    return digest.hexdigest()[:16]
