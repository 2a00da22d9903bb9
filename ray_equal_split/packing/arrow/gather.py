"""Moves a column's values into pack order."""

import numpy as np
import pyarrow as pa

from ..._common.arrow import take_runs


def is_plain(values: pa.ChunkedArray) -> bool:
    """Whether the values are numbers with no null, which can be copied as bytes."""
    kind = values.type
    return not values.null_count and (pa.types.is_integer(kind) or pa.types.is_floating(kind))


def gather(
    values: pa.ChunkedArray, starts: np.ndarray, lengths: np.ndarray, targets: np.ndarray
) -> pa.Array:
    """An array in which each run `values[start : start + length]` begins at its target.

    The starts ascend, no run crosses a chunk, and the targets leave no gap.
    """
    kind = values.type
    if not is_plain(values):
        order = np.argsort(targets)  # Arrow copies runs of any type, though more slowly.
        return take_runs(values, starts[order], lengths[order])

    from ..planning.kernels import copy_runs

    width, total = kind.byte_width, int(lengths.sum())
    buffer = pa.allocate_buffer(total * width)
    out = np.frombuffer(buffer, np.uint8)
    chunk_start = 0
    for chunk in values.chunks:
        runs = slice(*starts.searchsorted([chunk_start, chunk_start + len(chunk)]))
        if runs.start < runs.stop:
            source = np.frombuffer(chunk.buffers()[1], np.uint8)
            source.flags.writeable = False
            within = starts[runs] + (chunk.offset - chunk_start)
            copy_runs(source, within * width, lengths[runs] * width, out, targets[runs] * width)
        chunk_start += len(chunk)
    return pa.Array.from_buffers(kind, total, [None, buffer])
