"""Hashes that tell one stream from another: of sampled rows, and of the files behind it.

What is hashed, and how it is encoded, is part of the stored state format.
"""

import datetime
import decimal
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from typing import Any

from ..._common.chance import hex_digest
from ..._common.warn import warn
from .state import Files

MOST_OPENED_FILES = 20_000
_TAIL_BYTES = 4096  # In Parquet this is the footer, with its statistics.


class Sampler:
    """Picks each of a stream's first 32 rows, then rows 3% apart: 600 rows of a billion."""

    def __init__(self) -> None:
        self.rows: list[int] = []
        self._seen = self._next = 0

    def add(self, size: int) -> list[int]:
        """The rows to sample in the next block, counted from its start."""
        rows = []
        while self._next < self._seen + size:
            rows.append(self._next - self._seen)
            self.rows.append(self._next)
            self._next += 1 + self._next // 32
        self._seen += size
        return rows


def hash_rows(previous: str, rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """The running hash after each of `rows`."""
    hashes = []
    for row in rows:
        text = previous + json.dumps(dict(row), sort_keys=True, default=_plain)
        hashes.append(previous := hex_digest(text))
    return hashes


def identify_files(files: Sequence[tuple[Any, str]], known: Sequence[bytes] = ()) -> Files | None:
    """Hash the size and last bytes of each (file system, path), so that files may be moved.

    `known` are the hashes of further files.
    """
    if not (files or known):
        return None
    if len(files) > MOST_OPENED_FILES:
        warn(
            f"The dataset has {len(files):,} files, so a resume checks their names and order but "
            "not their content."
        )
        marks = [PurePosixPath(path).name.encode() for _, path in files]
    else:
        with ThreadPoolExecutor(16) as pool:
            marks = list(pool.map(lambda file: _mark(*file), files))
    marks += known
    return Files(len(marks), hex_digest(b"/".join(marks)))


def _mark(filesystem: Any, path: str) -> bytes:
    with filesystem.open_input_file(path) as file:
        size = file.size()
        tail = file.read_at(min(size, _TAIL_BYTES), max(0, size - _TAIL_BYTES)) if size else b""
    return hashlib.sha256(b"%d/%b" % (size, tail)).digest()


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal):
        return str(value)
    return type(value).__name__  # Its repr may hold an address, which differs from run to run.
