"""How a batch says which of its rows are repeats, also if the user has asked for no column.

Repeats come last, so their number is enough. It lies in the metadata of the batch's schema.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from .names import MARKS_REPEATS


def with_repeats(batch: Any, count: int) -> Any:
    """A batch whose last `count` rows are marked, if it is a table."""
    if not (count and isinstance(batch, pa.Table)):
        return batch
    note = {MARKS_REPEATS: b"%d of %d" % (count, len(batch))}
    return batch.replace_schema_metadata((batch.schema.metadata or {}) | note)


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
            "the batch holds repeats, and has been cut or joined since the split marked them; pass "
            'padding_column="repeat" to the split, which marks each row'
        )
    return np.arange(len(table)) >= rows - count
