"""Files and their bytes. Every call to storage is made here, and is tried again if it fails."""

import contextlib
import io
import random
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.fs as pafs

T = TypeVar("T")

PATIENCE_S = 20.0  # For one call that keeps failing.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 4.0
# Asking again would not change these answers.
_DEFINITE = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_MISTAKES = (ValueError, TypeError, NotImplementedError, ImportError)
# What fsspec's stores call the mark that changes with a file's content, the surest first.
_VERSION_KEYS = ("ETag", "etag", "blob_id", "sha", "Last-Modified", "LastModified", "created")

_USER = re.compile(r"(?<!abfs)(?<!abfss)://(?:[^/@:\s]*:(?!\d+/)[^@\s]*|[^/@\s]*)@")
QUERY = re.compile(r"\?[\w.%-]+=[^\s'\"]*")  # Any other question mark is a wildcard.


class FileError(ValueError):
    """Something is wrong with a file. The message names it."""


class StorageError(FileError):
    """The bytes of a file cannot be had. That says nothing about its content."""


def without_secrets(text: str) -> str:
    """`text` without the user part and the query of any URL in it."""
    return QUERY.sub("", _USER.sub("://", text))


def retried(name: str, call: Callable[[], T]) -> T:
    """The result of a call to storage about the file or folder `name`."""
    deadline, pause = time.monotonic() + PATIENCE_S, _FIRST_PAUSE_S
    while True:
        try:
            return call()
        except FileError:
            raise
        except Exception as error:  # Each of fsspec's stores has errors of its own.
            cause = without_secrets(str(error) or type(error).__name__)
            if _is_transient(error):
                if time.monotonic() + pause < deadline:
                    time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
                    pause = min(2 * pause, _LONGEST_PAUSE_S)
                    continue
                cause = f"the storage kept failing for {PATIENCE_S:.0f} s ({cause})"
        # Outside the handler, so that no traceback shows the first error and a URL in it.
        raise StorageError(f"{name}: {cause}")


def _is_transient(error: Exception) -> bool:
    data = sys.modules.get("ray.data")  # The readers also work without Ray.
    if data and any(
        text in str(error) for text in data.DataContext.get_current().retried_io_errors
    ):
        return True
    return not (isinstance(error, _DEFINITE + _MISTAKES) or "ACCESS_DENIED" in str(error))


def fsspec_behind(filesystem: pafs.FileSystem) -> Any:
    """The file system of fsspec that Arrow's wraps, or None."""
    handler: Any = getattr(filesystem, "handler", None)
    return handler.fs if type(handler) is pafs.FSSpecHandler else None


class Declared(NamedTuple):
    """What the user has said about a source's files. `Source` describes each field."""

    format: str | None = None
    field: str | None = None
    dtype: str | None = None
    end_token: int | None = None

    @property
    def is_flat(self) -> bool:
        return not (self.dtype is None and self.end_token is None)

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

    @property
    def stamp(self) -> tuple[Any, ...]:
        """What its store says of it and of its index. While that stays, so does the content."""
        return self.size, self.mtime_ns, self.version, self.index and self.index.stamp

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, pafs.LocalFileSystem)

    def open(self) -> pa.NativeFile:
        if self.content is not None:
            return pa.BufferReader(self.content)
        return pa.PythonFile(_RetryingFile(self), "r")

    def loaded(self) -> "File":
        with self.open() as raw:
            return replace(self, content=raw.read())

    def versioned(self) -> "File":
        if not (store := fsspec_behind(self.filesystem)):
            return self
        info = retried(self.name, lambda: store.info(self.path))
        keys = () if info.get("mtime") else _VERSION_KEYS
        version = next((str(info[key]) for key in keys if info.get(key)), "")
        return replace(self, version=version, index=self.index and self.index.versioned())

    def now(self) -> "File | None":
        """The file as its store describes it at this moment, or None if it has gone."""
        if store := fsspec_behind(self.filesystem):
            store.invalidate_cache(self.path)
        info = retried(self.name, lambda: self.filesystem.get_file_info(self.path))
        index = self.index and self.index.now()
        if info.type != pafs.FileType.File or (self.index and not index):
            return None
        found = replace(self, size=info.size, mtime_ns=info.mtime_ns, index=index)
        return found.versioned() if self.version else found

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
        file = self._file
        stream, self._stream = self._stream, None
        if stream is None and (store := fsspec_behind(file.filesystem)):
            stream = store.open(file.path, "rb", cache_type="none")  # s3fs would read 50 MB ahead.
        elif stream is None:
            stream = file.filesystem.open_input_file(file.path)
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
