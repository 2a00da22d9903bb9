"""Keeps what the index found in each file, so that a restart need not read the files again.

An entry counts only while its file has the same stamp. A cache that cannot be read or written,
or that fails its checksum, is the same as none.
"""

import contextlib
import gzip
import json
import os
import uuid
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa

from ... import __version__
from ..._common.chance import hex_digest
from ..files.file import File

SETTING = "RAY_EQUAL_SPLIT_CACHE"  # A folder, or "off".
_MOST_SOURCES = 1000  # Those that were used longest ago are removed.


def cache_folder() -> Path | None:
    given = os.environ.get(SETTING, "")
    if given.lower() in ("off", "0", "false", "no"):
        return None
    usual = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(given or Path(usual, "ray_equal_split"))


class IndexCache:
    """The entries of one source. `settings` is all besides a file that decides its entry."""

    def __init__(self, settings: Any) -> None:
        key = repr([__version__, pa.__version__, settings]).encode()
        folder = cache_folder()
        self._path = folder and folder / f"{hex_digest(key, 32)}.index"
        self._entries: dict[str, Any] = {}
        self._schemas: list[pa.Schema] = []
        if self._path:
            with contextlib.suppress(OSError, EOFError, ValueError, TypeError, zlib.error):
                schemas, entries = json.loads(gzip.decompress(self._path.read_bytes()))
                self._schemas = [
                    pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(s))) for s in schemas
                ]
                self._entries = dict(entries)
                self._path.touch()

    def get(self, file: File) -> tuple[pa.Schema, Any] | None:
        """The schema and the JSON that were saved for the file, if it is still the same."""
        identity, schema, about = self._entries.get(file.name, (None, 0, None))
        if identity is None or identity != _identity(file):
            return None
        return self._schemas[schema], about

    def save(self, entries: Iterable[tuple[File, pa.Schema, Any]]) -> None:
        if not self._path:
            return
        schemas: dict[str, int] = {}
        saved = {}
        for file, schema, about in entries:
            number = schemas.setdefault(schema.serialize().to_pybytes().hex(), len(schemas))
            saved[file.name] = _identity(file), number, about
        partial = self._path.with_name(f"{uuid.uuid4().hex}.index")
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            partial.write_bytes(gzip.compress(json.dumps([list(schemas), saved]).encode(), 1))
            partial.replace(self._path)
            kept = sorted(self._path.parent.glob("?" * 32 + ".index"), key=os.path.getmtime)
            for path in kept[:-_MOST_SOURCES]:
                path.unlink()


def _identity(file: File) -> list[Any] | None:
    """The name lacks a URL's query, which may say which file is meant, and may be a secret."""
    path = hex_digest(os.fsencode(file.path))
    return file.stamp and [path, file.is_largest and file.declared.is_flat, *file.stamp]
