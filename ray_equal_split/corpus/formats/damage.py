"""Rows that cannot be read are an error, or become placeholders under `damaged="skip"`.

A placeholder is a row of nulls, with a hidden column that says what is wrong. It is removed late.
Until then every other row keeps its number, so it lands in the same chunk and has the same
provenance as in an undamaged file.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from ..._common.arrow import take_rows
from ..._common.warn import warn
from ..files.stores import FileError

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
    causes = table[DAMAGE].drop_null().unique().to_pylist()
    return take_rows(table, sound_rows(table)).drop_columns([DAMAGE]), causes


def sound_rows(table: pa.Table) -> np.ndarray:
    if DAMAGE not in table.column_names:
        return np.arange(len(table))
    return np.flatnonzero(table[DAMAGE].is_null().to_numpy())


def warn_of_damage(places: Iterable[str]) -> None:
    warn(*(f"skipped {place}" for place in places))
