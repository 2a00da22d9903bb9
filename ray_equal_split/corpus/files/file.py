"""A file, what its store says of it, and its bytes."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.fs as pafs

from .stores import MOST_DOWNLOAD_BYTES, FileError, fsspec_behind, retried

# What fsspec's stores call a hash of a file's content, and what else changes if that is written.
_VERSION_KEYS = ("ETag", "etag", "blob_id", "sha")
_TRACE_KEYS = ("Last-Modified", "LastModified", "created", "ino")


class Declared(NamedTuple):
    """What the user has said about a source's files. `Source` describes each field."""

    format: str | None = None
    field: str | None = None
    dtype: str | None = None
    end_token: int | None = None
    start_token: int | None = None

    @property
    def is_flat(self) -> bool:
        return (self.dtype, self.end_token, self.start_token) != (None, None, None)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


UNDECLARED = Declared()


@dataclass(frozen=True)
class File:
    """A file as a listing found it."""

    filesystem: pafs.FileSystem = field(repr=False)
    path: str = field(repr=False)  # It may hold a secret, such as a URL's signature.
    name: str  # As the user knows it.
    size: int
    mtime_ns: int | None
    content: bytes | None = field(default=None, repr=False)  # If it has been read whole.
    version: str = ""  # Such as an ETag, if the store has one and `versioned` has asked for it.
    declared: Declared = UNDECLARED
    index: "File | None" = None  # The file beside it that says where its documents lie.
    labels: "File | None" = None  # The file beside it that says which of its tokens are scored.
    trace: str = ""  # What else its store says of the last write, once `versioned` has asked.
    folder: str = ""  # The folder in which it was found, unless the user has named it.
    is_largest: bool = True  # Of its source's files.

    @property
    def companions(self) -> list["File"]:
        return [file for file in (self.index, self.labels) if file]

    @property
    def stamp(self) -> list[Any] | None:
        """What its store says of it and its companions. While that stays, so does the content.

        None if the store says nothing that a write would change.
        """
        own = [self.mtime_ns, self.version, self.trace]
        others = [f.stamp for f in self.companions]
        return [self.size, *own, *others] if any(own) and all(others) else None

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, pafs.LocalFileSystem)

    def open(self) -> pa.NativeFile:
        if self.content is not None:
            return pa.BufferReader(self.content)
        return pa.PythonFile(_RetryingFile(self), "r")

    def loaded(self) -> "File":
        if self.content is not None:
            return self
        with self.open() as raw:
            return replace(self, content=raw.read())

    def versioned(self) -> "File":
        """The file with all that its store can add to its `stamp`."""
        version, trace, changed_ns = "", "", 0
        if store := fsspec_behind(self.filesystem):
            info = retried(self.name, lambda: store.info(self.path))
            version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
            trace = "".join(f"{info[key]}/" for key in _TRACE_KEYS if info.get(key))
            changed_ns = int(1e9 * info["created"]) if type(info.get("created")) is float else 0
        elif path := _on_disk(self.filesystem, self.path):
            found = retried(self.name, lambda: os.stat(path))
            # A program can set a file's `mtime` back, but not its `ctime`.
            trace, changed_ns = f"{found.st_ctime_ns}/{found.st_ino}", found.st_ctime_ns
        mtime_ns = max(self.mtime_ns or 0, changed_ns) or None
        return self._with(File.versioned, version=version, trace=trace, mtime_ns=mtime_ns)

    def now(self) -> "File | None":
        """The file as its store describes it at this moment, or None if it has gone."""
        found = self._listed_again()
        return found and found.versioned()

    def _listed_again(self) -> "File | None":
        store = fsspec_behind(self.filesystem)
        if store and not ("hf" in store.protocol and "@" in self.path):  # A commit never changes.
            store.invalidate_cache(self.path)
        info = retried(self.name, lambda: self.filesystem.get_file_info(self.path))
        found = self._with(File._listed_again, size=info.size, mtime_ns=info.mtime_ns)
        return found if info.is_file and len(found.companions) == len(self.companions) else None

    def _with(self, renew: Callable[["File"], "File | None"], **fields: Any) -> "File":
        index, labels = (file and renew(file) for file in (self.index, self.labels))
        return replace(self, index=index, labels=labels, **fields)

    def beside(self, suffix: str) -> "File | None":
        """The file whose name is this one's with `suffix` added, if there is one."""
        return File(self.filesystem, self.path + suffix, self.name + suffix, 0, None).now()

    @contextlib.contextmanager
    def reporting(self, place: str = "") -> Iterator[None]:
        """An error in this block names the file, and the `place` in it."""
        try:
            yield
        except FileError:
            raise
        except (OSError, EOFError, ValueError, pa.ArrowException) as error:
            raise FileError(": ".join(filter(None, (self.name, place, str(error))))) from error


def _on_disk(filesystem: pafs.FileSystem, path: str) -> str | None:
    if isinstance(filesystem, pafs.SubTreeFileSystem):
        return _on_disk(filesystem.base_fs, filesystem.base_path + path)
    return path if isinstance(filesystem, pafs.LocalFileSystem) else None


class _RetryingFile(io.RawIOBase):
    """A file that survives a failed read: it opens again, and goes on at the same byte."""

    def __init__(self, file: File) -> None:
        self._file, self._at = file, 0
        self._stream: Any = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        left = self._file.size - self._at
        wanted = left if size is None or size < 0 else min(size, left)
        data = retried(self._file.name, lambda: self._fetch(wanted)) if wanted > 0 else b""
        self._at += len(data)
        return data

    def _fetch(self, size: int) -> bytes:
        file, store = self._file, fsspec_behind(self._file.filesystem)
        stream, self._stream = self._stream, None
        if stream is None and store:
            stream = store.open(file.path, "rb", cache_type="none")  # s3fs would read 50 MB ahead.
        elif stream is None:
            stream = file.filesystem.open_input_file(file.path)
        try:
            stream.seek(self._at)
            parts = [stream.read(size)]
        except ValueError:  # An HTTP server that sends no parts of a file.
            if not store or file.size > MOST_DOWNLOAD_BYTES:
                raise
            stream = io.BytesIO(store.cat_file(file.path))
            stream.seek(self._at)
            parts = [stream.read(size)]
        while (size := size - len(parts[-1])) > 0:
            if not parts[-1]:
                raise OSError(f"it ended before its {file.size:,} bytes")
            parts.append(stream.read(size))
        self._stream = stream
        return b"".join(parts)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        super().close()
