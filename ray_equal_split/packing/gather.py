"""Moves a column's values into pack order."""

import numpy as np
import pyarrow as pa


def gather(
    values: pa.ChunkedArray, starts: np.ndarray, lengths: np.ndarray, targets: np.ndarray
) -> pa.Array:
    """An array in which each run `values[start : start + length]` begins at its target.

    The starts ascend, no run crosses a chunk, and the targets leave no gap.
    """
    kind = values.type
    if values.null_count or not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        order = np.argsort(targets)  # Arrow copies runs of any type, though more slowly.
        views = pa.LargeListViewArray.from_arrays(starts[order], lengths[order], whole(values))
        return views.flatten()

    from .kernels import copy_runs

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


def whole(values: pa.ChunkedArray) -> pa.Array:
    """The values in one piece, with no copy if they already are."""
    return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
