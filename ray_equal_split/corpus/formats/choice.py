"""Says which files of a folder hold a source's rows, and which reader each file needs."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

import pyarrow as pa

from .base import Reader, Wanted
from .csv import CsvReader
from .flat_tokens import FlatTokensReader, states_its_type
from .indexed_tokens import DatatroveReader, MegatronReader
from .ipc import IpcReader
from .json import JsonLinesReader, JsonStreamReader
from .parquet import ParquetReader
from .plain import DocumentReader, LinesReader, LineStreamReader
from .storage import Declared, File, FileError
from .text import COMPRESSED, is_plain_lines, is_raw_utf8, open_text
from .tokens import source_to_write

# The suffixes of each format. Files of the first four are rows wherever they lie.
FORMATS: dict[str, tuple[str, ...]] = {
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".arrows", ".feather", ".ipc"),
    "csv": (".csv", ".tsv"),
    "json": (".json", ".jsonl", ".ndjson"),
    "megatron": (".bin", ".idx"),
    "datatrove": (".ds",),
    "text": (),
    "lines": (),
}
SUFFIXES = {suffix for name in ("parquet", "arrow", "csv", "json") for suffix in FORMATS[name]}
_FLAT_SUFFIXES = (".bin", ".npy", ".ds")
_BY_SUFFIX = {suffix: name for name, suffixes in FORMATS.items() for suffix in suffixes}

# Where the name of a format settles the reader.
_BY_FORMAT: dict[str | None, type[Reader]] = {
    "parquet": ParquetReader,
    "arrow": IpcReader,
    "csv": CsvReader,
    "text": DocumentReader,
}
_BY_INDEX: dict[str, type[Reader]] = {".idx": MegatronReader, ".index": DatatroveReader}
READERS: tuple[type[Reader], ...] = (
    *_BY_FORMAT.values(),
    *_BY_INDEX.values(),
    *(JsonLinesReader, JsonStreamReader, LinesReader, LineStreamReader, FlatTokensReader),
)

_HEAD_BYTES = 4096
_HAS_JSON = re.compile(r'^[\s\ufeff\[]*\{\s*("|\}|\Z)|\A[\s\ufeff\[\]]*\Z', re.MULTILINE)
_BINARY = re.compile("[\0-\x08]")


def _suffix(path: str) -> str:
    name = PurePosixPath(path.lower())
    return (PurePosixPath(name.stem) if name.suffix in COMPRESSED else name).suffix


def has_data_suffix(path: str) -> bool:
    return _suffix(path) in SUFFIXES


def data_among(paths: Sequence[str], declared: Declared) -> list[str]:
    """Those of a folder's files that hold its rows.

    They are the files with a suffix of the declared format, or all if none has one. Without a
    format, token files count only where there are no tables: they were often made from those.
    """
    choices: list[Sequence[str] | set[str]]
    if declared.is_flat:
        choices = [_FLAT_SUFFIXES]
    elif declared.format:
        choices = [FORMATS[declared.format]]
    else:
        choices = [SUFFIXES, (*FORMATS["megatron"], *FORMATS["datatrove"]), _FLAT_SUFFIXES]
    for suffixes in choices:
        if found := [path for path in paths if _suffix(path) in suffixes]:
            return found
    return list(paths) if len(choices) == 1 else []


def index_path(path: str, declared: Declared) -> str | None:
    """Where a file's index of documents would lie, if it is to be read by one."""
    name = _BY_SUFFIX.get(PurePosixPath(path).suffix)
    if declared.is_flat or declared.format not in (None, name):
        return None
    return {"megatron": path.removesuffix(".bin") + ".idx", "datatrove": f"{path}.index"}.get(
        name or ""
    )


def reader_for(file: File, wanted: Wanted) -> Reader:
    """The reader that its source calls for, or else the file's name, or else its first bytes."""
    return _reader_class(file)(file, wanted)


def _reader_class(file: File) -> type[Reader]:
    declared = file.declared
    name = declared.format or _BY_SUFFIX.get(_suffix(file.name))
    if declared.is_flat:
        return FlatTokensReader
    if file.index:
        return _BY_INDEX[PurePosixPath(file.index.path).suffix]
    if declared.field is not None:
        return JsonStreamReader
    if name in _BY_FORMAT:
        return _BY_FORMAT[name]
    with file.open() as raw:
        head = raw.read(_HEAD_BYTES)
    if name == "lines":
        return LinesReader if is_raw_utf8(file, head) else LineStreamReader
    if declared.format in (None, "json"):
        if head.startswith(b"PAR1"):
            return ParquetReader
        if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
            return IpcReader
        if name == "json" or _HAS_JSON.search(_text_at_start(file)):
            return JsonLinesReader if is_plain_lines(file, head) else JsonStreamReader
    raise FileError(f"{file.name}: {_what_to_write(file, head)}")


def _text_at_start(file: File) -> str:
    # A stream that breaks here is left to the reader, which knows what to do with damage.
    with contextlib.suppress(OSError, EOFError, pa.ArrowException), open_text(file) as text:
        return text.read(_HEAD_BYTES)
    return ""


def _what_to_write(file: File, head: bytes) -> str:
    """Why a file cannot be read as it is named, and the `Source` that would read it."""
    if states_its_type(head):
        return f"the file does not state where its documents end. {source_to_write(file, None)}"
    if index := index_path(file.name, file.declared):
        return f"its index {index} is missing. {source_to_write(file, 'uint16')}"
    if name := file.declared.format:
        return f"files in the format {name!r} end in {FORMATS[name][0]}, and this one does not"
    if _suffix(file.name) in _FLAT_SUFFIXES or _BINARY.search(_text_at_start(file)):
        return f"it is in no format that states its layout. {source_to_write(file, 'uint16')}"
    return f"it is not Parquet, Arrow or JSON. {text_to_write(file.name)}"


def text_to_write(name: str) -> str:
    return (
        f'Read plain text as Source({name!r}, format="text") for one document a file, or with '
        'format="lines" for one a line'
    )
