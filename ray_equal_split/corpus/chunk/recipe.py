"""A `Recipe` holds what all chunks of a corpus share: the columns to read, and the stages."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..._common.arrow import (
    empty_table,
)
from ..formats.base import Wanted
from ..formats.damage import warn_of_damage
from ..formats.sizes import row_sizes, token_counts
from ..formats.types import RowError
from ..options import CorpusOptions
from ..order.chunks import Chunk, Stretch
from .reading import StretchReader, with_provenance
from .stages import Ending, Stage

_BLOCK_BYTES, _MOST_BLOCKS = 16 << 20, 16  # A chunk leaves its task as blocks of about this size.


def _unheard(counts: object) -> None:
    pass


def _unwatched(chunk: Chunk) -> Any:
    return contextlib.nullcontext()


class Reports(NamedTuple):
    """Where a task tells what it has read."""

    tokens: Callable[[dict[str, int]], Any] = _unheard  # Gets more tokens of each source.
    passes: Callable[[dict[str, float]], Any] = _unheard
    damage: Callable[[list[str]], Any] = warn_of_damage
    attempt: Callable[[Chunk], Any] = _unwatched  # A task makes each chunk within it.


@dataclass(frozen=True)
class Recipe:
    """What every chunk of a corpus is made by."""

    wanted: Wanted
    provenance: tuple[str, ...]  # The columns that say where a row is from.
    blocks: int
    stages: tuple[Stage, ...] = ()
    ending: Ending | None = None
    reports: Reports = Reports()  # noqa: RUF009 (frozen)

    @classmethod
    def of(cls, options: CorpusOptions, *stages: Stage) -> "Recipe":
        blocks = min(max(1, options.chunk_bytes // _BLOCK_BYTES), _MOST_BLOCKS)
        return cls(options.wanted, options.provenance_columns, blocks, stages)

    @property
    def kept(self) -> dict[str, str]:
        return {name: value for stage in self.stages for name, value in stage.kept.items()}

    def keeping(self, kept: dict[str, str]) -> "Recipe":
        """This recipe, with those values in the stages that have such."""
        stages = (
            replace(stage, kept={name: kept.get(name, own) for name, own in stage.kept.items()})
            for stage in self.stages
        )
        return replace(self, stages=tuple(stages))

    def lengths_of(self, table: pa.Table) -> np.ndarray:
        """Each row's tokens, or its bytes if it has none."""
        tokens = token_counts(table, self.wanted.tokens)
        return self.sizes_of(table) if tokens is None else tokens

    def sizes_of(self, table: pa.Table) -> np.ndarray:
        """Each row's bytes, without its provenance, which depends on where the files lie."""
        return row_sizes(table.drop_columns(list(self.provenance)) if self.provenance else table)

    def reader(self, stretch: Stretch) -> StretchReader:
        """For a sample, in which no piece is cut."""
        return StretchReader(stretch, self.wanted, self.wanted, self.provenance)

    def before_steps(self, source: str, schema: pa.Schema) -> pa.Schema:
        """The columns that the first stage gets for files of this schema."""
        if not self.provenance:
            return schema
        return with_provenance(
            empty_table(schema), self.provenance, source, "", np.arange(0)
        ).schema

    def run_stages(
        self, table: pa.Table, source: str, place_of: Callable[[int], str], stages: Sequence[Stage]
    ) -> pa.Table:
        """The result of some first `stages` for rows of a source. `place_of` names such a row."""
        for stage in stages:
            if len(table):
                try:
                    table = stage(table)
                except RowError as error:
                    place = functools.partial(place_of, error.row)
                    raise self.located(error, stage, source, place) from None
                if not set(self.provenance) <= set(table.column_names):
                    raise ValueError(
                        f"{stage.name} dropped the columns {self.provenance}, which provenance= "
                        "adds; keep them in its result"
                    )
        return table

    def located(
        self, error: RowError, stage: Stage, source: str, place: Callable[[], str]
    ) -> ValueError:
        if stage.id != self.stages[0].id:  # A stage before it may have moved the rows.
            return ValueError(f"source {source!r}, after transform: {error}")
        return ValueError(f"{place()}: {error.cause}")
