"""Says which reader a file needs, and which other files belong to it."""

import contextlib
import re
from pathlib import PurePosixPath

import pyarrow as pa

from .base import Reader, Wanted
from .csv import CsvReader
from .flat_tokens import BoundedTokensReader, FlatTokensReader
from .indexed_tokens import DatatroveReader, MegatronReader
from .ipc import IpcReader
from .json import JsonLinesReader, JsonStreamReader
from .parquet import ParquetReader
from .plain import DocumentReader, LinesReader, LineStreamReader
from .storage import Declared, File
from .stores import FileError
from .text import COMPRESSED, is_plain_lines, is_raw_utf8, open_text
from .token_arrays import states_its_type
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
FLAT_SUFFIXES = (".bin", ".npy", ".ds")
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
    *(JsonLinesReader, JsonStreamReader, LinesReader, LineStreamReader),
    *(FlatTokensReader, BoundedTokensReader),
)
# From the name of a token file to that of its labels or mask: datatrove, GPT-NeoX and OLMo.
_LABEL_NAMES = (
    (r"\.ds$", ".ds.loss"),
    (r"_document\.bin$", "_label_document.bin"),
    (r"_text_document\.bin$", "_label_document.bin"),
    (r"token_ids(_part_\d+\.npy)$", r"labels_mask\1"),
    (r"input_ids\.npy$", "label_mask.npy"),
)

_HEAD_BYTES = 4096
_HAS_JSON = re.compile(r'^[\s\ufeff\[]*\{\s*("|\}|\Z)|\A[\s\ufeff\[\]]*\Z', re.MULTILINE)
_BINARY = re.compile("[\0-\x08]")


def suffix_of(path: str) -> str:
    """The suffix that names a file's format, in lower case."""
    name = PurePosixPath(path.lower())
    return (PurePosixPath(name.stem) if name.suffix in COMPRESSED else name).suffix


def has_data_suffix(path: str) -> bool:
    return suffix_of(path) in SUFFIXES


def index_path(path: str, declared: Declared) -> str | None:
    """Where a file's index of documents would lie, if it is to be read by one."""
    if path.endswith(".npy") and not declared.format:
        return f"{path.removesuffix('.npy')}.csv.gz"
    name = _BY_SUFFIX.get(PurePosixPath(path).suffix)
    if declared.is_flat or declared.format not in (None, name):
        return None
    return {"megatron": path.removesuffix(".bin") + ".idx", "datatrove": f"{path}.index"}.get(
        name or ""
    )


def label_paths(path: str) -> list[str]:
    """Where the labels or the mask of a token file could lie."""
    return [re.sub(name, other, path) for name, other in _LABEL_NAMES if re.search(name, path)]


def reader_for(file: File, wanted: Wanted) -> Reader:
    """The reader that its source calls for, or else the file's name, or else its first bytes."""
    return _reader_class(file)(file, wanted)


def _reader_class(file: File) -> type[Reader]:
    declared = file.declared
    name = declared.format or _BY_SUFFIX.get(suffix_of(file.name))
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


def text_to_write(name: str) -> str:
    return (
        f'Read plain text as Source({name!r}, format="text") for one document a file, or with '
        'format="lines" for one a line'
    )
