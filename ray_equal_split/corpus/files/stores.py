"""Calls to storage. A call that fails is tried again, and is never read as "no such file"."""

import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import pyarrow.fs as pafs
import tenacity

T = TypeVar("T")

PATIENCE_S = 20.0  # For one call that keeps failing.
MOST_DOWNLOAD_BYTES = 64 << 20  # Of a file whose server sends it only whole.
_PAUSES = tenacity.wait_random_exponential(0.1, max=4)
# Asking again would not change these answers.
_DEFINITE = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_MISTAKES = (ValueError, TypeError, NotImplementedError, ImportError)
_ASK_AGAIN = (408, 425, 429)  # And any HTTP status from 500 on.

_USER = re.compile(r"(?<!abfs)(?<!abfss)://(?:[^/@:\s]*:(?!\d+/)[^@\s]*|[^/@\s]*)@")
_AZURE_KEY = re.compile(r"(abfss?://[^/@:\s]*):(?!\d+/)[^@\s]*@")  # Its user is no secret.
QUERY = re.compile(r"\?[\w.%-]+=[^\s'\"]*")  # Any other question mark is a wildcard.


class FileError(ValueError):
    """Something is wrong with a file. The message names it."""


class StorageError(FileError, OSError):
    """The bytes of a file cannot be had. That says nothing about its content."""


def without_secrets(text: str) -> str:
    """`text` without the user part and the query of any URL in it."""
    return QUERY.sub("", _USER.sub("://", _AZURE_KEY.sub(r"\1@", text)))


def retried(name: str, call: Callable[[], T]) -> T:
    """The result of a call to storage about the file or folder `name`."""
    again = tenacity.retry_if_exception(lambda error: _is_transient(_behind(error)))
    patience = tenacity.stop_after_delay(PATIENCE_S)
    try:
        return tenacity.Retrying(stop=patience, wait=_PAUSES, retry=again, reraise=True)(call)
    except FileError:
        raise
    except Exception as error:  # Each of fsspec's stores has errors of its own.
        fault = _behind(error)
    cause = without_secrets(str(fault) or type(fault).__name__)
    if _is_transient(fault):
        cause = f"the storage kept failing for {PATIENCE_S:.0f} s ({cause})"
    # Outside the handler, so that no traceback shows the first error and a URL in it.
    raise StorageError(f"{name}: {cause}")


def _behind(error: BaseException) -> BaseException:
    """The real error. fsspec reports any failure of an HTTP request as a missing file."""
    cause = error.__cause__
    is_http = type(cause).__module__.startswith("aiohttp")
    is_hidden = is_http or isinstance(cause, ConnectionError | TimeoutError)
    return cause if cause and is_hidden and isinstance(error, FileNotFoundError) else error


def _is_transient(error: BaseException) -> bool:
    if not isinstance(error, Exception) or isinstance(error, FileError):
        return False
    data = sys.modules.get("ray.data")  # The readers also work without Ray.
    if data and any(
        text in str(error) for text in data.DataContext.get_current().retried_io_errors
    ):
        return True
    if isinstance(status := getattr(error, "status", None), int) and status >= 400:
        return status >= 500 or status in _ASK_AGAIN
    return not (isinstance(error, _DEFINITE + _MISTAKES) or "ACCESS_DENIED" in str(error))


class FsspecHandler(pafs.FSSpecHandler):
    """Lets Arrow use a store of fsspec. Arrow's own handler reports what fails as not there."""

    def get_file_info(self, paths: list[str]) -> list[pafs.FileInfo]:
        infos = ((path, self._if_there(self.fs.info, path)) for path in paths)
        return [self._described(path, info) for path, info in infos]

    def get_file_info_selector(self, selector: pafs.FileSelector) -> list[pafs.FileInfo]:
        def below(folder: str, entries: list[dict[str, Any]]) -> Iterator[pafs.FileInfo]:
            for entry in entries:
                if (path := entry["name"].rstrip("/")).strip("/") == folder.strip("/"):
                    continue
                info = self._if_there(self.fs.info, path) if entry.get("islink") else entry
                yield (found := self._described(path, info))
                if selector.recursive and found.type == pafs.FileType.Directory:
                    yield from below(path, self.fs.ls(entry["name"], detail=True))

        root = selector.base_dir
        return list(below(root, self._if_there(self.fs.ls, root, detail=True) or []))

    @staticmethod
    def _if_there(call: Callable[..., T], path: str, **options: Any) -> T | None:
        try:
            return call(path, **options)
        except FileNotFoundError as error:
            if _is_transient(_behind(error)):
                raise
            return None

    def _described(self, path: str, info: dict[str, Any] | None) -> pafs.FileInfo:
        if info is None:
            return pafs.FileInfo(path, pafs.FileType.NotFound)
        if info["type"] == "file" and info["size"] is None:
            info = info | {"size": self.fs.size(path) or self._counted_size(path)}
        return self._create_file_info(path, info)

    def _counted_size(self, path: str) -> int:
        with self.fs.open(path, "rb", block_size=0) as stream:
            size = 0
            while part := stream.read(1 << 20):
                if (size := size + len(part)) > MOST_DOWNLOAD_BYTES:
                    raise ValueError(
                        f"its server does not say how long it is, and such a file may have up to "
                        f"{MOST_DOWNLOAD_BYTES >> 20} MB; download it first"
                    )
        return size


def fsspec_behind(filesystem: pafs.FileSystem) -> Any:
    """The file system of fsspec that Arrow's wraps, or None."""
    handler: Any = getattr(filesystem, "handler", None)
    return handler.fs if type(handler) in (FsspecHandler, pafs.FSSpecHandler) else None
