"""The trainers' loaders. They leave out the repeats that fill up a split.

A batch of nothing else keeps one row, since every rank must run the model at every step.
"""

from collections import deque
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ... import _ray
from ..._common.names import SEQ_LENGTHS
from ..._ray import slice_rows
from ...split.messages import EVERY_ROW
from ..loader import ResumableSplitLoader, SplitLoader


class Real(NamedTuple):
    """What a batch holds apart from repeats."""

    rows: int
    tokens: int | None  # If the rows are packs.


class TrainerLoader(SplitLoader):
    """A loader whose batches hold only real rows.

    Attributes:
        real: Of the batch that it has handed out last.
    """

    real = Real(0, None)

    def _prepare(self, blocks: Iterator[tuple[Any, int]]) -> Iterator[tuple[Any, int]]:
        getattr(self.collate_fn, "choose", lambda: None)()  # The model is wrapped by now.
        options = self.split.options
        marks = options.global_batch and options.padding_column
        counts = deque[tuple[Real, int]]()

        def own_rows() -> Iterator[tuple[Any, int]]:
            for block, repeats in blocks:
                own = self._own(len(block) - repeats)
                rows = slice_rows(block, *((own.start, own.stop) if own else (0, 1)))
                counts.append((Real(len(own), _tokens_in(rows) if own else 0), len(block)))
                # A collator of rows would pass on a column that the user has not asked for.
                yield _ray.to_arrow(rows).drop_columns(marks) if marks else rows, 0

        for batch, _ in super()._prepare(own_rows()):
            self.real, rows = counts.popleft()
            yield batch, rows

    def _own(self, real_rows: int) -> range:
        return range(real_rows)


class ResumableTrainerLoader(TrainerLoader, ResumableSplitLoader):
    """For a split with `deterministic=True`."""


class EvaluationLoader(TrainerLoader):
    """Gives every row once, also of a split that would drop its remainder."""

    is_last = False

    changes = EVERY_ROW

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
    def changes(self) -> dict[str, Any]:  # type: ignore[override]
        options = self.split.options
        length = {"rows_per_split": None, "epoch_rows": options.layout.fixed_rows, "multiple_of": 1}
        return (
            EVERY_ROW
            | length
            | {"replicas": options.n, "deterministic": True, "global_batch": None}
        )

    def _own(self, real_rows: int) -> range:
        size = self.batch_size or 1
        return range(real_rows)[self.shard * size : (self.shard + 1) * size]


def _tokens_in(block: Any) -> int | None:
    if not (isinstance(block, pa.Table) and SEQ_LENGTHS in block.column_names):
        return None
    return pc.sum(pc.list_flatten(block[SEQ_LENGTHS])).as_py()
