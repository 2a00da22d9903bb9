"""Parquet. Its footer says all that the index needs."""

import functools
import hashlib
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from ..._arrow import empty_table
from .base import UNKNOWN, Reader, Survey, Unit
from .sizes import token_counts
from .types import concat

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "INT64": 8, "INT96": 8, "FLOAT": 4, "DOUBLE": 8}
_BATCH_BYTES = 4 << 20
_MOST_CACHED_BYTES = 32 << 20

# A process reads the same files for chunk after chunk, and a footer can outweigh a row group.
_footers: dict[tuple[str, int, int | None], bytes] = {}


class ParquetReader(Reader):
    @functools.cached_property
    def _footer(self) -> bytes:
        file = self.file
        if footer := _footers.get(key := (file.name, file.size, file.mtime_ns)):
            return footer
        with file.reporting(), file.open() as raw:
            end = raw.read_at(8, file.size - 8) if file.size >= 12 else b""
            length = 8 + int.from_bytes(end[:4], "little")
            if not end.endswith(b"PAR1") or length > file.size:
                raise ValueError("not Parquet, or cut short: it does not end in a footer")
            footer = raw.read_at(length, file.size - length)
        if len(_footers) >= 4096 or sum(map(len, list(_footers.values()))) > _MOST_CACHED_BYTES:
            _footers.clear()
        return _footers.setdefault(key, footer) if file.mtime_ns else footer

    @functools.cached_property
    def _metadata(self) -> pq.FileMetaData:
        with self.file.reporting("the Parquet footer"):
            return pq.read_metadata(pa.BufferReader(b"PAR1" + self._footer))

    def mark(self) -> bytes:
        return hashlib.sha256(self._footer).digest()[:16]

    def survey(self) -> Survey:
        metadata = self._metadata
        with self.file.reporting():
            every = metadata.schema.to_arrow_schema()
            empty = self._checked(empty_table(every), 0)
        leaves = self._leaves(empty.column_names)
        has_ids = token_counts(empty, self.wanted.tokens) is not None
        ids = self._leaves([self.wanted.tokens]) if has_ids else []
        units, first_row = [], 0
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            nbytes = sum(_decoded_bytes(group.column(leaf)) for leaf in leaves)
            tokens = group.column(ids[0]).num_values if len(ids) == 1 else UNKNOWN
            if rows := group.num_rows:
                units.append(Unit(number, first_row, rows, max(rows, nbytes), tokens))
            first_row += rows
        return Survey(empty.schema.remove_metadata(), units)

    def _leaves(self, names: list[str]) -> list[int]:
        schema, within = self._metadata.schema, tuple(f"{name}." for name in names)
        return [i for i in range(len(schema)) if f"{schema.column(i).path}.".startswith(within)]

    def pieces(
        self, unit: Unit, count: int, wanted: Sequence[int], schema: pa.Schema
    ) -> Iterator[pa.Table]:
        if count > 1:
            return super().pieces(unit, count, wanted, schema)
        return iter([concat(list(self._read(unit, unit.rows, buffer_size=0)))])

    def batches(self, unit: Unit, schema: pa.Schema) -> Iterator[pa.Table]:
        # Buffered, so that a large row group is fetched only as far as it is used.
        rows = max(1, min(unit.rows // 8, unit.rows * _BATCH_BYTES // unit.nbytes))
        return self._read(unit, rows, buffer_size=min(_BATCH_BYTES, 1 + unit.nbytes // 32))

    def _read(self, unit: Unit, rows: int, buffer_size: int) -> Iterator[pa.Table]:
        with self.file.reporting(f"row group {unit.number}"), self.file.open() as raw:
            file = pq.ParquetFile(
                raw,
                metadata=self._metadata,
                buffer_size=buffer_size,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            names, done = self.wanted.among(file.schema_arrow.names), 0
            for batch in file.iter_batches(rows, [unit.number], names, use_threads=False):
                yield self._checked(pa.Table.from_batches([batch]), unit.first_row + done)
                done += len(batch)
            if done != unit.rows:
                raise ValueError(f"it has {done:,} rows, and its footer says {unit.rows:,}")


def _decoded_bytes(column: pq.ColumnChunkMetaData) -> int:
    if width := _WIDTHS.get(column.physical_type):
        return column.num_values * width
    return column.total_uncompressed_size + 4 * column.num_values
