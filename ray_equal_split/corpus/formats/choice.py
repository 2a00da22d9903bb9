"""Says which reader a file needs."""

import contextlib
import re
from pathlib import PurePosixPath

import pyarrow as pa

from ..files.file import File
from ..files.names import (
    BY_SUFFIX,
    FLAT_SUFFIXES,
    FORMATS,
    index_path,
    suffix_of,
    text_to_write,
)
from ..files.stores import FileError
from .base import Reader, Wanted
from .csv import CsvReader
from .flat_tokens import BoundedTokensReader, FlatTokensReader
from .indexed_tokens import DatatroveReader, MegatronReader
from .ipc import IpcReader
from .json import JsonLinesReader, JsonStreamReader
from .parquet import ParquetReader
from .plain import DocumentReader, LinesReader, LineStreamReader
from .text import is_plain_lines, is_raw_utf8, open_text
from .token_arrays import states_its_type
from .tokens import source_to_write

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
    *(JsonLinesReader, JsonStreamReader, LinesReader, LineStreamReader),
    *(FlatTokensReader, BoundedTokensReader),
)
_HEAD_BYTES = 4096
_HAS_JSON = re.compile(r'^[\s\ufeff\[]*\{\s*("|\}|\Z)|\A[\s\ufeff\[\]]*\Z', re.MULTILINE)
_BINARY = re.compile("[\0-\x08]")


def reader_for(file: File, wanted: Wanted) -> Reader:
    """The reader that its source calls for, or else the file's name, or else its first bytes."""
    return _reader_class(file)(file, wanted)


def _reader_class(file: File) -> type[Reader]:
    declared = file.declared
    name = declared.format or BY_SUFFIX.get(suffix_of(file.name))
    if file.index:
        return _BY_INDEX.get(PurePosixPath(file.index.path).suffix, BoundedTokensReader)
    if declared.is_flat:
        return FlatTokensReader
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
    if (index := index_path(file.name, file.declared)) and not file.name.endswith(".npy"):
        return f"its index {index} is missing. {source_to_write(file, 'uint16')}"
    if name := file.declared.format:
        return f"files in the format {name!r} end in {FORMATS[name][0]}, and this one does not"
    if suffix_of(file.name) in FLAT_SUFFIXES or _BINARY.search(_text_at_start(file)):
        return f"it is in no format that states its layout. {source_to_write(file, 'uint16')}"
    return f"it is not Parquet, Arrow or JSON. {text_to_write(file.name)}"
