"""Opens text as people save it: compressed, with a byte-order mark, or as UTF-16."""

import contextlib
import io
import json
import lzma
import re
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa

from ..files.file import File
from ..files.names import COMPRESSED
from ..files.stores import FileError
from . import limits

BATCH_CHARS = 1 << 20
_FETCH_BYTES = 4 << 20
NOT_UTF8 = "the text is not UTF-8; save the file as UTF-8"

# An array, or an object that goes on in the next line.
_SPREAD_OUT = re.compile(r"[\s\ufeff]*(\[|\{\s*[\r\n]|\{[^\r\n]*[,:[{][ \t]*[\r\n])")


def compression_of(file: File) -> str | None:
    return COMPRESSED.get(PurePosixPath(file.name.lower()).suffix)


def has_value_per_line(head: str) -> bool:
    return not _SPREAD_OUT.match(head)


def is_plain_lines(file: File, head: bytes) -> bool:
    """Whether the file is JSON Lines in which any byte range can be read by itself."""
    return is_raw_utf8(file, head) and has_value_per_line(head.decode(errors="replace"))


def is_raw_utf8(file: File, head: bytes) -> bool:
    return not compression_of(file) and _encoding_of(head) != "utf-16"


def _encoding_of(head: bytes) -> str:
    return json.detect_encoding(head[:3])  # With so few bytes, it goes by a mark alone.


@contextlib.contextmanager
def open_text(file: File) -> Iterator[io.TextIOWrapper]:
    """Line ends stay as they are. Bytes that are not UTF-8 become lone surrogates."""
    with file.open() as raw:
        stream: Any = pa.BufferedInputStream(raw, _FETCH_BYTES)
        if (codec := compression_of(file)) == "xz":
            stream = lzma.LZMAFile(stream)  # noqa: SIM115 (it ends with `raw`)
        elif codec:
            stream = pa.CompressedInputStream(stream, codec)
        try:
            buffered = io.BufferedReader(stream, 1 << 18)
            yield io.TextIOWrapper(
                buffered, _encoding_of(buffered.peek(3)), "surrogateescape", newline=""
            )
        except lzma.LZMAError as error:
            raise ValueError(str(error)) from error
        except OSError as error:
            if "requires too much memory" not in str(error):
                raise
            raise FileError(
                f"{file.name}: it was compressed with zstd --long, and its window is over the 128 "
                "MB that Arrow decodes; convert it with: zstd -dc --long=31 FILE | zstd -o NEW"
            ) from None


def read_line(text: io.TextIOBase) -> str | None:
    """The rest of the current line, or None if that is over the limit."""
    return read_row(text.readline, ends=("\n", "\r"))


def read_row(read: Callable[[int], str], ends: tuple[str, ...] = ()) -> str | None:
    """All that `read` gives up to one of the `ends`, or None if that is over the limit."""
    parts, size = [], 0
    while part := read(BATCH_CHARS):
        parts.append(part)
        if (size := size + limits.bytes_in(part)) > limits.MOST_ROW_BYTES:
            return None
        # A full part may stop between the two characters of one line end.
        if part.endswith(ends) and not (len(part) == BATCH_CHARS and part[-1] == "\r"):
            break
    return "".join(parts)


def count_lines(text: str) -> int:
    """How many line ends there are, of any kind."""
    return text.count("\n") + text.count("\r") - text.count("\r\n")
