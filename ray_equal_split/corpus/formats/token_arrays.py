"""Where the tokens lie in a flat file: behind a header of NumPy's or llm.c's, or from its start."""

import io
import math
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from ..files.file import File
from .tokens import source_to_write

_LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # By its magic number and version.
_LLM_C_HEADER_BYTES = 1024
_LLAMA_3_START = 128_000  # Before each document in llm.c's wide layout.
HEAD_BYTES = 4096


class TokenArray(NamedTuple):
    """A file's tokens, and the ids that set its documents apart. -1 stands for none."""

    offset: int  # Of the first token in the file.
    dtype: np.dtype
    length: int
    start_token: int
    end_token: int


def states_its_type(head: bytes) -> bool:
    """Whether a file that begins so has a header."""
    return head.startswith(npy.MAGIC_PREFIX) or _llm_c_type(head) is not None


def array_in(file: File, count: int | None = None) -> TokenArray:
    """By the header, or else by the user. `count` is the number of tokens, if bounds give it."""
    declared = file.declared
    with file.open() as raw:
        head = raw.read(12)
        offset, stated, in_header = _header(head + raw.read(HEAD_BYTES * states_its_type(head)))
    known = stated or declared.dtype
    if not known and count and file.size in (2 * count, 4 * count):
        known = f"<u{file.size // count}"
    start, end = (-1 if id is None else id for id in (declared.start_token, declared.end_token))
    if _llm_c_type(head) == "<u4" and (start, end) == (-1, _LLAMA_3_START):
        start, end = end, start
    if not known or (start == end == -1 and not file.index):
        missing = "where its documents end" if known else "its type"
        way_out = source_to_write(file, dtype=None if stated else known or "uint16")
        raise ValueError(f"the file does not state {missing}. {way_out}")
    dtype: np.dtype[Any] = np.dtype(known)
    if dtype.kind not in "iu" or not dtype.isnative:
        raise ValueError(f"it holds {dtype}, and token ids are little-endian integers")
    if declared.dtype and dtype != declared.dtype:
        raise ValueError(f"it states the type {dtype}; leave out dtype={declared.dtype!r}")
    if max(start, end) > np.iinfo(dtype).max:
        name = "start_token" if start > end else "end_token"
        raise ValueError(f"its type {dtype} cannot hold {name}={max(start, end)}")
    found, rest = divmod(file.size - offset, dtype.itemsize)
    if in_header is not None and (found, rest) != (in_header, 0):
        raise ValueError(
            f"it is cut short or has grown: it holds {max(0, found):,} tokens, and its header says "
            f"{in_header:,}"
        )
    if rest:
        raise ValueError(
            f"its {file.size:,} bytes are no whole number of {dtype} tokens, so it is cut short, "
            "or dtype= is wrong"
        )
    return TokenArray(offset, dtype, found, start, end)


def _llm_c_type(head: bytes) -> str | None:
    return _LLM_C_TYPES.get(struct.unpack_from("<ii", head)) if len(head) >= 12 else None


def _header(head: bytes) -> tuple[int, str | None, int | None]:
    """A header's size, and the type and number of tokens that it states."""
    if dtype := _llm_c_type(head):
        return _LLM_C_HEADER_BYTES, dtype, struct.unpack_from("<i", head, 8)[0]
    if not head.startswith(npy.MAGIC_PREFIX):
        return 0, None, None
    stream = io.BytesIO(head)
    major, _ = npy.read_magic(stream)
    read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    shape, is_by_column, kind = read(stream)
    if is_by_column and len(shape) > 1:
        raise ValueError("the array is stored column by column; save np.ascontiguousarray of it")
    return stream.tell(), kind.str, math.prod(shape)
