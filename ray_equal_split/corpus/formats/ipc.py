"""Arrow IPC, as a file or as the stream that `datasets` saves. A unit is a record batch."""

from collections.abc import Iterator

import pyarrow as pa

from ..._common.arrow import empty_table
from ..files.stores import retried
from .base import UNKNOWN, Reader, Survey, Unit
from .sizes import row_sizes, token_counts

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class IpcReader(Reader):
    """Reads an Arrow file or stream, one record batch at a time."""

    def _open(self) -> pa.NativeFile:
        if self.file.content is None and self.file.is_local:
            # Then a survey touches little but the offsets.
            return retried(self.file.name, lambda: pa.memory_map(self.file.path))
        return self.file.open()

    def survey(self) -> Survey:
        units, first_row = [], 0
        with self.file.reporting(), self._open() as raw:
            reader = _reader(raw)
            schema = self._checked(empty_table(reader.schema), 0).schema.remove_metadata()
            for number, batch in _numbered(raw, reader):
                table = self._checked(pa.Table.from_batches([batch]), first_row)
                counts = token_counts(table, self.wanted.tokens)
                tokens = UNKNOWN if counts is None else int(counts.sum())
                if rows := len(batch):
                    coded, expanded = (int(row_sizes(table, how).sum()) for how in (False, True))
                    nbytes = self._decoded(coded, expanded)
                    units.append(Unit(number, first_row, rows, nbytes, tokens))
                first_row += rows
        return Survey(schema, units)

    def _place(self, unit: Unit) -> str:
        return f"{self.file.name}: the batch at row {unit.first_row}"

    def batches(self, unit: Unit, schema: pa.Schema) -> Iterator[pa.Table]:
        with self.file.open() as raw:
            reader = _reader(raw)
            if isinstance(reader, pa.ipc.RecordBatchFileReader):
                batch = reader.get_batch(unit.number)
            elif "dictionary" in str(reader.schema.types):  # They come earlier in the stream.
                batch = next(found for at, found in _numbered(raw, reader) if at == unit.number)
            else:
                raw.seek(unit.number)
                batch = pa.ipc.read_record_batch(pa.ipc.read_message(raw), reader.schema)
            batch.validate(full=True)
            yield self._checked(pa.Table.from_batches([batch]), unit.first_row)


def _reader(raw: pa.NativeFile) -> pa.ipc.RecordBatchFileReader | pa.ipc.RecordBatchStreamReader:
    is_file = raw.read(6) == b"ARROW1"
    raw.seek(0)
    return pa.ipc.open_file(raw) if is_file else pa.ipc.open_stream(raw)


def _numbered(raw: pa.NativeFile, reader: pa.RecordBatchReader) -> Iterator[tuple[int, pa.Table]]:
    """Each batch, with its place in a file or its offset in a stream."""
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        yield from enumerate(map(reader.get_batch, range(reader.num_record_batches)))
        return
    offset = raw.tell()
    for batch in reader:
        yield offset, batch
        offset = raw.tell()
    if raw.read_at(8, offset) != _END_OF_STREAM:
        raise ValueError("the Arrow stream is cut short, or its writer was not closed")
