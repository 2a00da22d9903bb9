"""Rows that cannot be read: an error, or under `damaged="skip"` a placeholder.

A placeholder is a row of nulls that says what is wrong in a hidden column. It keeps every other
row at its number, so that cuts and provenance are the same as in an undamaged file.
"""

import numpy as np
import pyarrow as pa

from ..._common.arrow import take_rows
from .stores import FileError

DAMAGE = "__damage__"


def allow_damage(message: str, skips: bool) -> str:
    """`message`, which names a file and a place in it, if damage is skipped. Else it is raised."""
    if not skips:
        raise FileError(f'{message}. To leave out what is damaged, pass damaged="skip"') from None
    return message


def is_damage(error: Exception) -> bool:
    """Whether an error in decoding is the fault of the bytes, not of storage or this machine."""
    is_other = isinstance(error, FileError | MemoryError | NotImplementedError)
    return isinstance(error, OSError | EOFError | ValueError | pa.ArrowException) and not is_other


def placeholders(message: str, rows: int = 1) -> pa.Table:
    return pa.table({DAMAGE: pa.repeat(message, rows)})


def without_damage(table: pa.Table) -> tuple[pa.Table, list[str]]:
    """The rows that are no placeholders, and what is wrong with the others."""
    if DAMAGE not in table.column_names:
        return table, []
    marks = table[DAMAGE]
    good = np.flatnonzero(marks.is_null().to_numpy())
    return take_rows(table, good).drop_columns([DAMAGE]), marks.drop_null().unique().to_pylist()
