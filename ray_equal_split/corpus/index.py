"""What a source's files hold, found once for each `read_corpus`."""

import functools
import hashlib
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from .._progress import ProgressLine
from .chunk import KnownFile, Part
from .formats import UNKNOWN, File, ParquetReader, Unit, Wanted, merge_schemas, reader_for
from .listing import check_distinct, list_files, location
from .options import CorpusOptions
from .order import Line, Stretch
from .parallel import map_on_cluster

# Up to this size a source's text files are read whole, which finds every column and any damage.
_SMALL_SOURCE_BYTES = 64 << 20
_FEW_FILES = 256  # Their footers are read sooner than a task has started.
_MOST_STORED_PATHS = 8

UNIT = np.dtype([(name, np.int64) for name in (*Unit._fields, "pieces")])


class IndexedFile(NamedTuple):
    known: KnownFile
    schema: pa.Schema
    units: np.ndarray
    first_rows: Sequence[int]  # Of each piece, where provenance needs them.


@dataclass(eq=False, repr=False)
class SourceIndex:
    name: str
    paths: list[str]  # From which a later job can find the files again.
    schema: pa.Schema
    files: list[KnownFile]
    units: np.ndarray  # Those of all files.
    file_of: np.ndarray  # For each unit.
    first_rows: dict[int, Sequence[int]]  # By file.

    @functools.cached_property
    def counts_tokens(self) -> bool:
        """Whether its line is measured in tokens. Otherwise it is in bytes."""
        return bool((self.units["tokens"] != UNKNOWN).all())

    @functools.cached_property
    def nbytes(self) -> int:
        return int(self.units["nbytes"].sum())

    @property
    def sizes(self) -> np.ndarray:
        return np.maximum(
            self.units["tokens" if self.counts_tokens else "nbytes"], self.units["pieces"]
        )

    @property
    def rows(self) -> int | None:
        rows = self.units["rows"]
        return None if (rows == UNKNOWN).any() else int(rows.sum())

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """As JSON, what tells these files from others, wherever they lie."""
        digest = hashlib.sha256(b"".join(known.mark for known in self.files)).hexdigest()[:16]
        size = sum(known.file.size for known in self.files)
        return {"files": len(self.files), "bytes": size, "digest": digest}

    def line(self, seed: int | None) -> Line:
        return Line(
            self.sizes, self.units["pieces"], None if seed is None else f"{seed}/{self.name}"
        )

    def part(self, stretch: Stretch) -> Part:
        *fields, count = self.units[stretch.unit].tolist()
        unit, file = Unit(*fields), int(self.file_of[stretch.unit])
        first_row = unit.first_row + unit.rows * stretch.piece // count
        if file in self.first_rows:
            first_row = self.first_rows[file][stretch.piece]
        return Part(self.files[file], unit, count, stretch.piece, first_row, stretch.cut)


def build_index(name: str, paths: list[str], options: CorpusOptions) -> SourceIndex:
    listed_at = time.time_ns()
    files, passed_over = list_files(paths, options.filesystem)
    check_distinct(files)
    if passed_over:
        warnings.warn(
            f"source {name!r}: passed over {len(passed_over):,} files of other formats, such as "
            f"{passed_over[0].name}",
            stacklevel=4,
        )
    files.sort(key=lambda file: file.name)
    is_small = sum(file.size for file in files) <= _SMALL_SOURCE_BYTES
    survey = functools.partial(
        _survey_files, options.wanted, options.chunk_bytes, options.provenance, is_small, listed_at
    )
    only_footers = all(file.path.endswith(".parquet") for file in files)
    if len(files) <= _FEW_FILES and (only_footers or sum(f.size for f in files) <= 1 << 24):
        entries = survey(files)
    else:
        progress = ProgressLine(
            f"Indexed {{:,}} of {len(files):,} files of source {_escaped(name)}."
        )
        entries = map_on_cluster(survey, files, options.task_options, progress)
    empty = [entry.known.file.name for entry in entries if not len(entry.units)]
    if 0 < len(empty) < len(entries):
        warnings.warn(
            f"source {name!r}: {len(empty):,} files have no rows, such as {empty[0]}", stacklevel=4
        )
    if len(paths) > _MOST_STORED_PATHS:
        paths = [_common_folder(paths)]
    return assemble(name, [location(path, options.filesystem) for path in paths], entries)


def assemble(name: str, paths: list[str], entries: Sequence[IndexedFile]) -> SourceIndex:
    schema, seen = pa.schema([]), None
    for entry in entries:
        if entry.schema is not seen and len(entry.units):
            with entry.known.file.reporting():
                schema, seen = merge_schemas([schema, entry.schema]), entry.schema
    units = np.concatenate([entry.units for entry in entries])
    if not len(units):
        raise ValueError(f"source {name!r} has no rows in {', '.join(paths)}")
    file_of = np.repeat(np.arange(len(entries), dtype=np.int32), [len(e.units) for e in entries])
    first_rows = {i: entry.first_rows for i, entry in enumerate(entries) if entry.first_rows}
    return SourceIndex(name, paths, schema, [e.known for e in entries], units, file_of, first_rows)


def _survey_files(
    wanted: Wanted,
    chunk_bytes: int,
    provenance: bool,
    whole: bool,
    listed_at: int,
    files: Sequence[File],
) -> list[IndexedFile]:
    def survey(file: File) -> IndexedFile:
        reader = reader_for(file, wanted)
        if is_loaded := whole and not isinstance(reader, ParquetReader):
            reader = type(reader)(file.loaded(), wanted)
        schema, units = reader.survey()
        counts = [reader.count_pieces(unit, chunk_bytes) for unit in units]
        first_rows = reader.first_rows(sum(counts)) if provenance and units else ()
        table = np.array([(*unit, n) for unit, n in zip(units, counts, strict=True)], UNIT)
        known = KnownFile(file, type(reader), reader.mark(), is_loaded, listed_at)
        return IndexedFile(known, schema, table, first_rows)

    with ThreadPoolExecutor(8) as pool:
        entries = list(pool.map(survey, files))
    for i in range(1, len(entries)):  # Equal schemas become one object, to be sent and merged once.
        if entries[i].schema == entries[i - 1].schema:
            entries[i] = entries[i]._replace(schema=entries[i - 1].schema)
    return entries


def _common_folder(paths: list[str]) -> str:
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _escaped(name: str) -> str:
    return repr(name).replace("{", "{{").replace("}", "}}")
