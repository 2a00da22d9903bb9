"""The work that `transform`, `tokenize` and `pack` add to a corpus's reading tasks.

The first two are each a `Stage`, from a table to a table. `pack` is the `Ending`: it comes last,
and takes the rows in their shuffled order.
"""

import functools
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

# Whether a job that was saved with another value of an option may go on. It gets the option's name,
# and that value. So an argument that an error has asked for can be added at the resume.
Allows = Callable[[str, Any], bool]


def _allows_nothing(name: str, saved: Any) -> bool:
    return False


@dataclass(frozen=True, eq=False)
class Stage:
    """Work on a source's rows, from table to table. `make` is called once in each process.

    A stage that works `by_row` gives at most one row for each, whatever the others are. What `make`
    returns must then have a method `with_rows`, which also says which rows are left. As the last
    stage it follows the shuffle, so that a chunk's first blocks do not wait for its other rows.
    """

    name: str
    make: Callable[..., Any]
    options: dict[str, Any] = field(default_factory=dict)  # JSON that a resume must find the same.
    verbatim: tuple[str, ...] = ()  # Columns that it can take as JSON text, and prefers so.
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    as_written: frozenset[str] = frozenset()  # Columns that it turns into text, in lower case.
    by_row: bool = False
    preloads: bool = False  # What `make` returns has a method `preload`, for its slow first work.
    # Whether it leaves the tokens as they are, in rows that have these columns.
    keeps_tokens: Callable[[pa.Schema], bool] = lambda schema: False
    allows: Allows = _allows_nothing
    kept: dict[str, str] = field(default_factory=dict)  # For `make`. A resume has the saved job's.

    def __hash__(self) -> int:
        return hash(self.id)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stage) and (other.id, other.kept) == (self.id, self.kept)

    def __call__(self, table: pa.Table) -> pa.Table:
        result = _made(self)(table)
        if not isinstance(result, pa.Table):
            raise TypeError(f"{self.name} must return a pyarrow.Table, not {type(result).__name__}")
        return result

    def with_rows(self, table: pa.Table) -> tuple[pa.Table, np.ndarray]:
        return _made(self).with_rows(table)

    def preload(self) -> None:
        _made(self).preload()


@functools.lru_cache(16)
def _made(stage: Stage) -> Any:
    return stage.make(**stage.kept)


class Ending(NamedTuple):
    """The last work on a chunk. It gets the rows and the order to take them in, or None."""

    name: str
    run: Callable[[pa.Table, np.ndarray | None], Iterable[pa.Table]]
    options: dict[str, Any]
    window: int  # It may be run apart on each multiple of this many rows.
    preload: Callable[[], object] | None = None  # Does the slow part of a process's first `run`.
    allows: Allows = _allows_nothing
    remade: Callable[..., "Ending"] | None = None  # The same work, with other `options`.
    with_parts: Callable[..., pa.Table] | None = None  # As `Packer.with_parts`.
    check: Callable[[Any], None] | None = None  # Raises what a sample of a `Corpus` shows.

    def under(self, options: dict[str, Any]) -> "Ending":
        """This work, with some of its options changed."""
        options = self.options | options
        return self.remade(**options) if self.remade and options != self.options else self
