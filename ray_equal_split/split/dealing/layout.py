"""The options that the dealing rule takes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """The options that decide which shard gets which row."""

    shards: int
    multiple_of: int = 1
    remainder: str = "drop"
    rows_per_split: int | None = None
    interleave: bool = False

    def share(self, rows: int) -> int:
        """What each shard gets of so many rows."""
        rounds, rest = divmod(rows, self.shards * self.multiple_of)
        return (rounds + (rest > 0 and self.remainder == "pad")) * self.multiple_of
