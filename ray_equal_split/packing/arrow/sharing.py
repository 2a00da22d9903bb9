"""Finds how many tokens each sequence of a group can share with the one before it.

That is their common beginning, up to one token before the sequence's first target. The sequence
keeps that token, because its output predicts the first target. So every label stays with its own
sequence, and the loss needs no weights.
"""

import numpy as np
import pyarrow as pa

from ..._common.arrow import is_list, values_of
from ..._common.names import ATTENTION_MASK, IGNORED, LABELS, LOSS_MASKS, POSITION_IDS
from ..._common.runs import offsets_of, sums_of
from ..options import PackOptions
from .columns import check_per_token

# Beside the ids, these change what a model computes for a token, so they must be equal too.
_OTHER_INPUTS = (ATTENTION_MASK, POSITION_IDS, "token_type_ids")


def shared_tokens(
    table: pa.Table, options: PackOptions, group_sizes: np.ndarray, parts: np.ndarray
) -> np.ndarray:
    """A count for each of the `parts`, which are the lengths of all groups' sequences."""
    from ..planning.kernels import count_equal, count_leading

    starts = offsets_of(parts)
    row_lengths = sums_of(parts, group_sizes)

    def flat(name: str) -> np.ndarray | None:
        if name not in table.column_names or name in options.per_sequence:
            return None
        if not is_list(table[name].type):
            return None
        check_per_token(name, table[name], options.column, row_lengths)
        values = values_of(table[name]).to_numpy()
        return values if values.dtype.kind in "biu" else values.astype(np.float64)

    labels = flat(LABELS)
    masks = [m for m in map(flat, LOSS_MASKS) if m is not None]
    most = np.minimum(parts - 1, np.roll(parts, 1))
    most[offsets_of(group_sizes)[:-1][group_sizes > 0]] = 0
    if masks:
        is_scored = np.logical_and.reduce(masks if labels is None else [*masks, labels != IGNORED])
        count_leading(is_scored, False, starts[:-1] + 1, most)
    elif labels is not None:  # Nothing predicts a first token, so the search begins at the second.
        count_leading(labels, IGNORED, starts[:-1] + 1, most)
    else:
        return np.zeros_like(parts)
    for values in map(flat, (options.column, *_OTHER_INPUTS)):
        if values is not None:
            count_equal(values, starts, most)
    return most
