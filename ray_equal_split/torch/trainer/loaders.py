"""The trainers' data loaders. They leave out the padding rows that even out the splits.

A batch that has only padding rows keeps one, since every rank must run the model at every step.
"""

from collections.abc import Generator, Iterator
from itertools import chain
from typing import Any

import pyarrow as pa

from ..._common.repeats import repeat_columns, rows_of, with_repeats
from ...split.messages import EVERY_ROW, LoopPlan
from ..batching import Real, without_padding
from ..loader import ResumableSplitLoader, SplitLoader
from .collating import RowCollator

NO_ROWS = Real(0, 0, 0)


class TrainerLoader(SplitLoader):
    """A loader whose batches hold only real rows.

    Attributes:
        real: Of the batch that it has handed out last.
    """

    real = NO_ROWS

    def _prepare(self, tables: Iterator[pa.Table]) -> Iterator[tuple[Any, int]]:
        if (first := next(tables, None)) is None:
            return
        if isinstance(self.collate_fn, RowCollator):  # Here, and not in each worker process.
            self.collate_fn.choose(first)
        tables = chain([first], tables)
        for batch, (real, rows) in self._workers.collate(map(self._real_rows, tables)):
            self.real = real
            yield batch, rows

    def _real_rows(self, table: pa.Table) -> tuple[pa.Table, tuple[Real, int]]:
        own, options = self._own(table), self.split.options
        real = Real.of(own)
        own = without_padding(own, real)
        if options.global_batch:  # A collator of rows would pass on a column that nobody asked for.
            own = own.drop_columns(repeat_columns(own.schema))
        return with_repeats(own, 0), (real, len(table))

    def _own(self, table: pa.Table) -> pa.Table:
        return table


class ResumableTrainerLoader(TrainerLoader, ResumableSplitLoader):
    """For a split with `deterministic=True`."""


class EvaluationLoader(TrainerLoader):
    """Gives every row once, also of a split that would drop its remainder."""

    is_last = False

    plan = LoopPlan(EVERY_ROW)

    def __iter__(self) -> Generator[Any, None, None]:  # type: ignore[override]
        batches = ((batch, self.real) for batch in super().__iter__())
        ahead = next(batches, None)
        while (current := ahead) is not None:
            ahead = next(batches, None)
            (batch, self.real), self.is_last = current, ahead is None
            yield batch


class PredictionLoader(EvaluationLoader):
    """Gives the rows in the dataset's order, step by step and rank by rank.

    Every rank reads all of a step's rows, and keeps its own. So its dataset's batch size is that of
    all shards together.
    """

    shard = 0

    @property
    def plan(self) -> LoopPlan:  # type: ignore[override]
        options = self.split.options
        length = {"rows_per_split": None, "epoch_rows": options.layout.fixed_rows, "multiple_of": 1}
        one_shard = {"replicas": options.n, "deterministic": True, "global_batch": None}
        return LoopPlan(EVERY_ROW | length | one_shard)

    def _own(self, table: pa.Table) -> pa.Table:
        size = self.batch_size or 1
        own = rows_of(table, self.shard * size, (self.shard + 1) * size)
        return (
            own
            if len(own)
            else with_repeats(table[:1].drop_columns(repeat_columns(table.schema)), 1)
        )
