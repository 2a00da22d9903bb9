"""The options that the dealing rule takes."""

from dataclasses import dataclass

from ..._common.runs import ceil_div, whole_steps


@dataclass(frozen=True)
class Layout:
    """The options that decide which shard gets which row."""

    shards: int
    multiple_of: int = 1
    remainder: str = "drop"
    rows_per_split: int | None = None
    interleave: bool = False
    epoch_rows: int | None = None  # Over all shards.
    global_batch: int | None = None

    @property
    def step_rows(self) -> int:
        """The rows of a full step, over all shards."""
        return self.global_batch or self.shards * self.multiple_of

    @property
    def own_rows(self) -> int:
        """The rows that each shard gets of a full step, with any padding row."""
        return ceil_div(self.step_rows, self.shards)

    @property
    def fixed_rows(self) -> int | None:
        """The rows that an epoch is to have, over all shards."""
        return self.epoch_rows if self.rows_per_split is None else self.shards * self.rows_per_split

    @property
    def pads(self) -> bool:
        """Whether an epoch that is too short is filled up with repeats."""
        return self.remainder == "pad"

    def __str__(self) -> str:
        option = "global_batch" if self.global_batch else "multiple_of"
        if self.fixed_rows is not None:
            option = "rows_per_split" if self.rows_per_split else "epoch_rows"
        return f"{self.shards} shards with {option}={getattr(self, option):,}"

    def share(self, rows: int) -> int:
        """What each shard gets of so many rows.

        Under a `global_batch` the last step is short, and is padded to a multiple of the shards.

        >>> Layout(shards=4, remainder="pad", global_batch=256).share(300)
        75
        """
        if not self.global_batch:
            return whole_steps(rows, self.step_rows, self.remainder) * self.own_rows
        steps, rest = divmod(rows, self.global_batch)
        return steps * self.own_rows + ceil_div(rest, self.shards)
