"""How a batch says which of its rows are padding. `repeats_in` is the one way to ask.

A padding row is a copy of a real row, which is why the code calls it a *repeat*. The splitter marks
these rows in a boolean column. If the user has asked for no such column, a table that is handed out
keeps only their number, in the metadata of its schema. Padding rows come last.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from .names import MARKS_REPEATS


def with_repeats(batch: Any, count: int) -> Any:
    """A batch of which just the last `count` rows are marked, if it is a table."""
    if not isinstance(batch, pa.Table):
        return batch
    metadata = dict(batch.schema.metadata or {})
    was_marked = metadata.pop(MARKS_REPEATS, None)
    if count:
        metadata[MARKS_REPEATS] = b"%d of %d" % (count, len(batch))
    return batch.replace_schema_metadata(metadata or None) if count or was_marked else batch


def rows_of(table: pa.Table, start: int, stop: int) -> pa.Table:
    """A slice of the table, in which the padding rows are still marked."""
    return with_repeats(table[start:stop], int(repeats_in(table)[start:stop].sum()))


def repeat_columns(schema: pa.Schema) -> list[str]:
    """The splitter's `padding_column`, if it is there."""
    return [field.name for field in schema if MARKS_REPEATS in (field.metadata or {})]


def repeats_in(table: pa.Table) -> np.ndarray:
    """For each row, whether the splitter has marked it as a repeat."""
    for name in repeat_columns(table.schema):
        return table[name].to_numpy().astype(bool)
    note = (table.schema.metadata or {}).get(MARKS_REPEATS)
    count, rows = map(int, note.split(b" of ")) if note else (0, len(table))
    if rows != len(table) and count < rows:
        raise ValueError(
            "this batch has padding rows, but it has been cut or joined since the split marked "
            'them, so they can no longer be found. Pass padding_column="repeat" to the split, '
            "which marks each row in a column"
        )
    return np.arange(len(table)) >= rows - count
