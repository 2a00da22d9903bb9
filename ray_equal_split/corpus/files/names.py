"""What a file's name says: its format, and which other files belong to it."""

import re
from pathlib import PurePosixPath

from .file import Declared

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
BY_SUFFIX = {suffix: name for name, suffixes in FORMATS.items() for suffix in suffixes}

COMPRESSED = {
    ".gz": "gzip",
    ".bz2": "bz2",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".lz4": "lz4",
    ".xz": "xz",
}
# From the name of a token file to that of its labels or mask: datatrove, GPT-NeoX and OLMo.
_LABEL_NAMES = (
    (r"\.ds$", ".ds.loss"),
    (r"_document\.bin$", "_label_document.bin"),
    (r"_text_document\.bin$", "_label_document.bin"),
    (r"token_ids(_part_\d+\.npy)$", r"labels_mask\1"),
    (r"input_ids\.npy$", "label_mask.npy"),
)


def suffix_of(path: str) -> str:
    """The suffix that names a file's format, in lower case."""
    name = PurePosixPath(path.lower())
    return (PurePosixPath(name.stem) if name.suffix in COMPRESSED else name).suffix


def index_path(path: str, declared: Declared) -> str | None:
    """Where a file's index of documents would lie, if it is to be read by one."""
    if path.endswith(".npy") and not declared.format:
        return f"{path.removesuffix('.npy')}.csv.gz"
    name = BY_SUFFIX.get(PurePosixPath(path).suffix)
    if declared.is_flat or declared.format not in (None, name):
        return None
    return {"megatron": path.removesuffix(".bin") + ".idx", "datatrove": f"{path}.index"}.get(
        name or ""
    )


def label_paths(path: str) -> list[str]:
    """Where the labels or the mask of a token file could lie."""
    return [re.sub(name, other, path) for name, other in _LABEL_NAMES if re.search(name, path)]


def text_to_write(name: str) -> str:
    return (
        f'Read plain text as Source({name!r}, format="text") for one document a file, or with '
        'format="lines" for one a line'
    )
