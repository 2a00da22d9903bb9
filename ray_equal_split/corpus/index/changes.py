"""Notices that a file has changed, by one rule for every format and file system.

A file is unchanged if its size, times and ETag are. If those differ, its content is compared. So a
file that was only touched, or a node's own copy of it, also counts as unchanged.
"""

import time
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..files.file import File
from ..formats.base import Reader, Wanted

_WINDOWS, _WINDOW_BYTES = 8, 2048
_TICK_NS = 20_000_000  # Of a clock that gives files a time finer than seconds.


class KnownFile(NamedTuple):
    """A file as the index found it."""

    file: File
    reader: type[Reader]
    mark: bytes
    sample: int = 0  # A checksum of some of its content.
    checksum: int | None = None  # Of all of it, in a small source.
    notes: np.ndarray | None = None  # Its reader's.

    @property
    def short_mark(self) -> str:
        return f"{zlib.crc32(self.mark, self.sample):08x}"

    def open(self, wanted: Wanted) -> Reader:
        """A reader, if the file is still the same."""
        now = self.file.now()
        with self.file.reporting():
            if now is None:
                raise ValueError("no such file; it was there when read_corpus was called")
            reader = self.reader(now, wanted)
            reader.notes = self.notes
            if not self._is_same(reader):
                raise ValueError("the file has changed since read_corpus was called")
        return reader

    def _is_same(self, reader: Reader) -> bool:
        now, then = reader.file, self.file
        if now.stamp and now.stamp == then.stamp:
            return True
        pairs = list(zip([now, *now.companions], [then, *then.companions], strict=True))
        if any(new.size != old.size for new, old in pairs):
            return False
        if self.checksum is not None:
            return checksum_of(now) == self.checksum
        has_version = all(new.version == old.version for new, old in pairs)
        return has_version and sample_of(reader) == self.sample


def checksum_of(file: File) -> int:
    checksum = 0
    for each in (file, *file.companions):
        checksum = zlib.crc32(each.loaded().content or b"", checksum)
    return checksum


def sample_of(reader: Reader) -> int:
    """A checksum of a file's footer, or else of windows that are spread evenly over it."""
    if reader.has_footer:
        return zlib.crc32(reader.mark())
    checksum = 0
    for file in (reader.file, *reader.file.companions):
        with file.open() as raw:
            if file.size <= _WINDOWS * _WINDOW_BYTES:
                checksum = zlib.crc32(raw.read(), checksum)
                continue
            for number in range(_WINDOWS):
                start = (file.size - _WINDOW_BYTES) * number // (_WINDOWS - 1)
                checksum = zlib.crc32(raw.read_at(_WINDOW_BYTES, start), checksum)
    return checksum


def wait_until_changes_show(files: Sequence[File]) -> None:
    """A file that is written twice within a tick of its store's clock keeps its time."""
    times = (each.mtime_ns or 0 for file in files for each in (file, *file.companions))
    if newest := max(times):
        tick = _TICK_NS if newest % 10**9 else 10**9
        time.sleep(min(tick, max(0, newest + tick - time.time_ns())) / 1e9)
