"""Fills in labels and masks for a source of a mixture that lacks them.

If other sources have such columns, all tokens of this source must count in the loss.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ..._common.arrow import as_lists, is_list, is_mask, lengths_of
from ..._common.names import LABELS
from ..._common.runs import offsets_of
from ..formats.sizes import has_tokens
from ..formats.types import conform, merge_schemas


def mixed_schema(schemas: Sequence[pa.Schema], column: str) -> pa.Schema:
    """The columns of all sources. Any labels have a type that holds the tokens in `column`."""
    schema = merge_schemas(schemas)
    if LABELS not in schema.names or not is_list(schema.field(LABELS).type):
        return schema
    unlabelled = (each for each in schemas if LABELS not in each.names and column in each.names)
    return merge_schemas([schema, *(pa.schema({LABELS: s.field(column).type}) for s in unlabelled)])


def filled(table: pa.Table, schema: pa.Schema, column: str) -> pa.Table:
    """One source's rows, with the columns of the `mixed_schema`."""
    if not has_tokens(table.schema, column):
        return conform(table, schema)
    tokens = as_lists(table[column])
    for name in (f.name for f in schema if f.name not in table.column_names and is_list(f.type)):
        if name == LABELS:
            table = table.append_column(name, tokens)
        elif is_mask(name):
            offsets = offsets_of(lengths_of(tokens))
            ones = pa.LargeListArray.from_arrays(offsets, np.ones(offsets[-1], np.int8))
            table = table.append_column(name, ones)
    return conform(table, schema)
