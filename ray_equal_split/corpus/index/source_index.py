"""What a source's files hold, found once for each `read_corpus`."""

import functools
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..._common.chance import hex_digest
from ..._common.runs import ceil_div
from ..files.file import Declared, File
from ..files.listing import check_distinct, list_files
from ..files.stores import fsspec_behind
from ..files.urls import location
from ..formats.base import UNKNOWN, Unit, Wanted
from ..formats.choice import READERS, reader_for
from ..formats.text_reader import TextReader
from ..formats.types import merge_schemas
from ..options import CorpusOptions
from ..parallel import on_cluster, side_by_side
from ..rules import Rules
from ..source import Source
from .cache import IndexCache
from .changes import KnownFile, checksum_of, sample_of, wait_until_changes_show
from .holdout import Runs, held_runs
from .pieces import Cut, Piece

# Up to this size a source's text files are read whole, which finds every column and any damage.
_SMALL_SOURCE_BYTES = 64 << 20
_FEW_FILES = 256  # Their footers are read sooner than a task has started.
_FEW_BYTES = 1 << 24
_MOST_STORED_PATHS = 8
_MOST_TASKS = 512

UNIT = np.dtype([(name, np.int64) for name in (*Unit._fields, "pieces")])


class IndexedFile(NamedTuple):
    """What the index has found in one file. The cache keeps this."""

    known: KnownFile
    schema: pa.Schema
    units: np.ndarray
    first_rows: Sequence[int]  # Of each piece, where provenance needs them.
    held: Runs | None = None  # The places whose rows are held out.

    def to_json(self) -> list[Any]:
        """All but the file and the schema."""
        known = self.known
        notes = None if known.notes is None else known.notes.tolist()
        about = known.reader.__name__, known.mark.hex(), known.sample, known.checksum, notes
        return [*about, self.units.tolist(), self.first_rows, self.held]

    @classmethod
    def from_json(cls, file: File, schema: pa.Schema, saved: Any) -> "IndexedFile":
        name, mark, sample, checksum, notes, units, first_rows, held = saved
        (reader,) = (reader for reader in READERS if reader.__name__ == name)
        notes = notes and np.array(notes)
        known = KnownFile(file, reader, bytes.fromhex(mark), sample, checksum, notes)
        return cls(known, schema, np.array(list(map(tuple, units)), UNIT), first_rows, held)


@dataclass(eq=False, repr=False)
class SourceIndex:
    """The files of one source, and the units that they consist of."""

    name: str
    paths: list[str]  # From which a later job can find the files again.
    schema: pa.Schema
    files: list[KnownFile]
    units: np.ndarray  # Those of all files.
    file_of: np.ndarray  # For each unit.
    first_rows: dict[int, Sequence[int]]  # By file.
    held: dict[int, Runs]  # By file.

    @property
    def declared(self) -> Declared:
        return self.files[0].file.declared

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

    @property
    def respelled(self) -> list[str]:
        """The columns whose type forgets how a text file spelled a value, such as 3.10 or TRUE."""
        if not any(issubclass(known.reader, TextReader) for known in self.files):
            return []
        return [field.name for field in self.schema if field.type in (pa.float64(), pa.bool_())]

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """As JSON, what tells these files from others, wherever they lie."""
        return {
            "files": len(self.files),
            "bytes": sum(known.file.size for known in self.files),
            "digest": hex_digest(b"".join(known.mark for known in self.files)),
            "sample": hex_digest("".join(f"{known.sample}/" for known in self.files), 8),
        }

    def line_digest(self, options: CorpusOptions) -> str:
        """A hash of all but the files that decides which rows lie before a place on its line."""
        how = options.shuffle and [options.seed], options.columns and sorted(options.columns)
        declared = list(self.declared.to_json().items())
        numbers = np.c_[self.sizes, self.units["pieces"]].astype("<i8").tobytes()
        return hex_digest(repr((*how, *declared)).encode() + numbers, 8)

    def units_of(self, file: int) -> list[Unit]:
        return [Unit(*unit[:-1]) for unit in self.units[self.file_of == file].tolist()]

    def piece(self, unit: int, number: int, cut: Cut | None = None) -> Piece:
        *fields, total = self.units[unit].tolist()
        found, file = Unit(*fields), int(self.file_of[unit])
        first_row = found.first_row + found.rows * number // total
        if file in self.first_rows:
            first_row = self.first_rows[file][number]
        return Piece(self.files[file], found, total, number, first_row, cut)


def index_of(name: str, source: Source, options: CorpusOptions, rules: Rules) -> SourceIndex:
    """List and survey all files of a source. With a holdout, it has the rows of both parts."""
    paths = source.locations
    files = list_files(paths, options.filesystem, source.declared, rules)
    check_distinct(files)
    files.sort(key=lambda file: file.name)
    files = side_by_side(File.versioned, files, not fsspec_behind(files[0].filesystem))
    is_small = sum(file.size for file in files) <= _SMALL_SOURCE_BYTES
    wanted = options.wanted._replace(rules=rules, rough=True)
    settings = wanted, options.holdout, options.numbers_rows, is_small
    stored = [location(path, options.filesystem) for path in paths]

    cache = IndexCache([stored, source.declared, *settings])
    known = {
        file.name: IndexedFile.from_json(file, *found)
        for file in files
        if (found := cache.get(file))
    }
    if new := [file for file in files if file.name not in known]:
        wait_until_changes_show(new)
        survey = functools.partial(_survey_files, *settings)
        is_little = sum(_bytes_to_survey(file, options) for file in new) <= _FEW_BYTES
        if (len(new) == 1 and new[0].index) or (len(new) <= _FEW_FILES and is_little):
            found_now: Iterable[IndexedFile] = survey(new)
        else:
            size = ceil_div(len(new), _MOST_TASKS)
            groups = [new[start : start + size] for start in range(0, len(new), size)]
            found_now = chain(*on_cluster(survey, groups, options, f"Indexing {name}", _names))
        known |= {entry.known.file.name: entry for entry in found_now}
        cache.save((e.known.file, e.schema, e.to_json()) for e in known.values())
    entries = [known[file.name] for file in files]
    if len(stored) > _MOST_STORED_PATHS:
        stored = [_common_folder(stored)]
    return assemble(name, stored, entries)


def _bytes_to_survey(file: File, options: CorpusOptions) -> int:
    """About how much of a file the index reads, not counting its header or footer."""
    if file.index:
        return file.index.size
    is_scanned = not file.declared.is_flat or options.numbers_rows or options.holdout
    return file.size if is_scanned and not file.name.endswith(".parquet") else 0


def _names(files: Sequence[File]) -> list[str]:
    return [file.name for file in files]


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
    held = {i: entry.held for i, entry in enumerate(entries) if entry.held}
    files = [entry.known for entry in entries]
    return SourceIndex(name, paths, schema, files, units, file_of, first_rows, held)


def _survey_files(
    wanted: Wanted,
    holdout: float | None,
    provenance: bool,
    whole: bool,
    files: Sequence[File],
) -> list[IndexedFile]:
    def survey(file: File) -> IndexedFile:
        reader = reader_for(file, wanted)
        if is_loaded := whole and reader.loads_if_small:
            reader = type(reader)(file.loaded(), wanted)
        schema, units = reader.survey()
        counts = [reader.count_pieces(unit) for unit in units]
        first_rows = reader.first_rows(sum(counts)) if provenance and units else ()
        table = np.array([(*unit, n) for unit, n in zip(units, counts, strict=True)], UNIT)
        checksum = checksum_of(reader.file) if is_loaded or (whole and file.is_local) else None
        held = held_runs(reader, units, holdout) if holdout and units else None
        about = reader.mark(), sample_of(reader), checksum, reader.notes
        return IndexedFile(KnownFile(file, type(reader), *about), schema, table, first_rows, held)

    with ThreadPoolExecutor(8) as pool:
        entries = list(pool.map(survey, files))
    for i in range(1, len(entries)):  # Equal schemas become one object, to be sent and merged once.
        if entries[i].schema.equals(entries[i - 1].schema, check_metadata=True):
            entries[i] = entries[i]._replace(schema=entries[i - 1].schema)
    return entries


def _common_folder(paths: list[str]) -> str:
    folders = [path.split("/")[:-1] for path in paths]
    return "/".join(os.path.commonprefix(folders))  # noqa: RUF071 (these are lists of names)
