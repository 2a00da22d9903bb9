"""Parquet. Its footer says all that the index needs, except what repeated text decodes to."""

import functools
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from ..._common.arrow import empty_table
from ..._common.chance import digest
from .base import UNKNOWN, Reader, Survey, Unit
from .damage import is_damage
from .sizes import has_tokens, row_sizes
from .types import concat

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "INT64": 8, "INT96": 8, "FLOAT": 4, "DOUBLE": 8}
_BATCH_BYTES = 4 << 20
_MOST_CACHED_BYTES = 32 << 20
_SMALL_LEAF_BYTES = 8 << 20

# A process reads the same files for chunk after chunk, and a footer can outweigh a row group.
_footers: dict[tuple[str, object], bytes] = {}
_cached_bytes = 0


class ParquetReader(Reader):
    """Reads a Parquet file, one row group at a time."""

    has_footer = True
    loads_if_small = False

    @functools.cached_property
    def _footer(self) -> bytes:
        global _cached_bytes
        file = self.file
        if footer := _footers.get(key := (file.path, str(file.stamp))):
            return footer
        with file.reporting(), file.open() as raw:
            end = raw.read_at(8, file.size - 8) if file.size >= 12 else b""
            length = 8 + int.from_bytes(end[:4], "little")
            if not end.endswith(b"PAR1") or length > file.size:
                raise ValueError("not Parquet, or cut short: it does not end in a footer")
            footer = raw.read_at(length, file.size - length)
        _cached_bytes += length
        if len(_footers) >= 4096 or _cached_bytes > _MOST_CACHED_BYTES:
            _footers.clear()
            _cached_bytes = length
        return _footers.setdefault(key, footer) if file.stamp else footer

    @functools.cached_property
    def _metadata(self) -> pq.FileMetaData:
        with self.file.reporting("the Parquet footer"):
            return pq.read_metadata(pa.BufferReader(b"PAR1" + self._footer))

    def mark(self) -> bytes:
        return digest(self._footer)

    def survey(self) -> Survey:
        metadata = self._metadata
        with self.file.reporting():
            every = pq.ParquetFile(pa.BufferReader(b""), metadata=metadata).schema_arrow
            empty = self._checked(empty_table(every), 0)
        leaves = self._leaves(empty.column_names)
        has_ids = has_tokens(empty.schema, self.wanted.tokens)
        ids = self._leaves([self.wanted.tokens]) if has_ids else []
        units, first_row = [], 0
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            nbytes = sum(_decoded_bytes(group.column(leaf)) for leaf in leaves)
            tokens = group.column(ids[0]).num_values if len(ids) == 1 else UNKNOWN
            if rows := group.num_rows:
                units.append(Unit(number, first_row, rows, max(rows, nbytes), tokens))
            first_row += rows
        if self.wanted.rules.measures_growth:
            units = self._with_repeats(units, leaves)
        return Survey(empty.schema.remove_metadata(), units)

    def _with_repeats(self, units: list[Unit], leaves: list[int]) -> list[Unit]:
        """The units with their true sizes, if text that is stored once decodes to many copies.

        Only the row group that takes the least room for its rows is read, unless that one grows.
        """
        texts = [n for n in leaves if "BYTE_ARRAY" in self._metadata.schema.column(n).physical_type]

        def measured(unit: Unit) -> Unit:
            more = sum(self._growth(unit, leaf) for leaf in texts)
            return unit._replace(nbytes=self._decoded(unit.nbytes, unit.nbytes + more))

        densest = min(units, key=lambda unit: unit.nbytes / unit.rows, default=None)
        return list(map(measured, units)) if densest and measured(densest) != densest else units

    def _growth(self, unit: Unit, leaf: int) -> float:
        """How many more bytes a leaf of text decodes to than the footer suggests."""
        column = self._metadata.row_group(unit.number).column(leaf)
        estimate, path = _decoded_bytes(column), column.path_in_schema
        if column.physical_type == "FIXED_LEN_BYTE_ARRAY":
            return max(0, column.num_values * self._metadata.schema.column(leaf).length - estimate)
        if "DELTA_BYTE_ARRAY" in column.encodings:  # Each value shares a start with the last.
            rows, coded = min(unit.rows, 256), []
        elif _is_mostly_dictionary(column):
            rows, coded = unit.rows, [path]
        else:
            return 0
        try:
            with self.file.open() as raw:
                file = pq.ParquetFile(
                    raw, metadata=self._metadata, read_dictionary=coded, buffer_size=_BATCH_BYTES
                )
                batches = file.reader.iter_batches(rows, [unit.number], [leaf], False)
                table = pa.Table.from_batches([next(batches)])
        except Exception as error:
            if is_damage(error):  # It is reported when its rows are read.
                return 0
            raise
        return max(0, row_sizes(table, expanded=True).mean() * unit.rows - estimate)

    def _leaves(self, names: list[str]) -> list[int]:
        schema, within = self._metadata.schema, tuple(f"{name}." for name in names)
        return [i for i in range(len(schema)) if f"{schema.column(i).path}.".startswith(within)]

    def pieces(
        self, unit: Unit, count: int, wanted: Sequence[int], schema: pa.Schema
    ) -> Iterator[pa.Table]:
        if count > 1:
            return super().pieces(unit, count, wanted, schema)
        return iter([concat(list(self._sound(self._read(unit, unit.rows, buffer_size=0), unit)))])

    def _place(self, unit: Unit) -> str:
        return f"{self.file.name}: row group {unit.number}"

    def batches(self, unit: Unit, schema: pa.Schema) -> Iterator[pa.Table]:
        # Buffered, so that a large row group is fetched only as far as it is used.
        rows = max(1, min(unit.rows // 8, unit.rows * _BATCH_BYTES // unit.nbytes))
        return self._read(unit, rows, buffer_size=min(_BATCH_BYTES, 1 + unit.nbytes // 32))

    def _read(self, unit: Unit, rows: int, buffer_size: int) -> Iterator[pa.Table]:
        with self.file.open() as raw:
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


def _is_mostly_dictionary(column: pq.ColumnChunkMetaData) -> bool:
    """A writer whose dictionary is full goes on without it, and then stores each value whole."""
    if not (column.has_dictionary_page and column.num_values):
        return False
    dictionary = column.data_page_offset - column.dictionary_page_offset
    only_indices = column.total_compressed_size - dictionary <= 4 * column.num_values
    return only_indices or column.total_uncompressed_size <= _SMALL_LEAF_BYTES


def _decoded_bytes(column: pq.ColumnChunkMetaData) -> int:
    if width := _WIDTHS.get(column.physical_type):
        return column.num_values * width
    return column.total_uncompressed_size + 4 * column.num_values
