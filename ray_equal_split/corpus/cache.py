"""Keeps what the index found in each file, so that a restart need not read the files again.

An entry counts only while its file has the same identity. A cache that cannot be read or written,
or that fails its checksum, is the same as none.
"""

import contextlib
import gzip
import hashlib
import json
import os
import time
import uuid
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from .. import __version__
from .formats import File

SETTING = "RAY_EQUAL_SPLIT_CACHE"  # A folder, or "off".
_MOST_SOURCES = 1000  # Those that were used longest ago are removed.
_TICK_NS = 20_000_000  # Of a clock that gives files a time finer than seconds.


def cache_folder() -> Path | None:
    given = os.environ.get(SETTING, "")
    if given.lower() in ("off", "0", "false", "no"):
        return None
    usual = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(given or Path(usual, "ray_equal_split"))


class IndexCache:
    """The entries of one source. `settings` is all besides a file that decides its entry."""

    def __init__(self, settings: Any, files: Sequence[File]) -> None:
        key = repr([__version__, pa.__version__, settings]).encode()
        folder = cache_folder()
        self._path = folder and folder / f"{hashlib.sha256(key).hexdigest()[:32]}.index"
        self._identities = {file.name: _identity(file) for file in files} if folder else {}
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
        if identity is None or identity != self._identities[file.name]:
            return None
        return self._schemas[schema], about

    def wait_until_changes_show(self, files: Sequence[File]) -> None:
        """A file that is written twice within a tick of its store's clock keeps its time."""
        times = (found[1] for file in files if (found := self._identities.get(file.name)))
        if newest := max(filter(None, times), default=0):
            tick = _TICK_NS if newest % 10**9 else 10**9
            time.sleep(min(tick, max(0, newest + tick - time.time_ns())) / 1e9)

    def save(self, entries: Iterable[tuple[File, pa.Schema, Any]]) -> None:
        if not self._path:
            return
        schemas: dict[str, int] = {}
        saved = {}
        for file, schema, about in entries:
            number = schemas.setdefault(schema.serialize().to_pybytes().hex(), len(schemas))
            saved[file.name] = self._identities[file.name], number, about
        partial = self._path.with_name(f"{uuid.uuid4().hex}.index")
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            partial.write_bytes(gzip.compress(json.dumps([list(schemas), saved]).encode(), 1))
            partial.replace(self._path)
            kept = sorted(self._path.parent.glob("?" * 32 + ".index"), key=os.path.getmtime)
            for path in kept[:-_MOST_SOURCES]:
                path.unlink()


def _identity(file: File) -> list[Any] | None:
    """The size, the time of the last change and what else a store tells. None if it tells none."""
    own = _own_identity(file)
    if own and file.index:
        index = _own_identity(file.index)
        return index and [own[0], max(own[1] or 0, index[1] or 0), own, index]
    return own


def _own_identity(file: File) -> list[Any] | None:
    if file.is_local:  # A program can set a file's `mtime` back, but not its `ctime`.
        with contextlib.suppress(OSError):
            found = os.stat(file.path)
            return [file.size, found.st_ctime_ns, file.mtime_ns, found.st_ino]
    return [file.size, file.mtime_ns, file.version] if file.mtime_ns or file.version else None
