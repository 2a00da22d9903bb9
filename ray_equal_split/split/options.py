"""The options of `streaming_split`, checked once."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

_NEED_EQUALITY = (
    "remainder",
    "padding_column",
    "multiple_of",
    "replicas",
    "rows_per_split",
    "deterministic",
    "interleave",
)


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)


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


@dataclass(frozen=True)
class SplitOptions:
    n: int
    equal: bool = True
    locality_hints: Sequence[str] | None = None
    remainder: str = "drop"
    padding_column: str | None = None
    multiple_of: int = 1
    replicas: int = 1
    rows_per_split: int | None = None
    deterministic: bool = False
    interleave: bool = False
    prefetch_next_epoch: bool = False
    max_lag_bytes: int | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is int or (field.type == int | None and value is not None):
                object.__setattr__(self, name, whole_number(name, value))
            elif field.type is bool and not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
            if not self.equal and name in _NEED_EQUALITY and value != field.default:
                raise ValueError(f"{name}={value!r} needs equal splits; pass equal=True")

        if self.remainder not in ("drop", "pad"):
            raise ValueError(f'remainder must be "drop" or "pad", not {self.remainder!r}')
        if self.padding_column is not None:
            if not (isinstance(self.padding_column, str) and self.padding_column):
                raise TypeError(f"padding_column must be a name, not {self.padding_column!r}")
            if self.remainder != "pad":
                raise ValueError('padding_column marks repeated rows; pass remainder="pad" too')
        if self.n % self.replicas:
            raise ValueError(f"n={self.n} must be a multiple of replicas={self.replicas}")
        if (self.rows_per_split or 0) % self.multiple_of:
            raise ValueError(
                f"rows_per_split={self.rows_per_split} must be a multiple of "
                f"multiple_of={self.multiple_of}"
            )
        if isinstance(self.locality_hints, str):
            raise TypeError("locality_hints must be a list of node ids, not one string")
        if self.locality_hints is not None and len(self.locality_hints) != self.n:
            raise ValueError(
                f"locality_hints has {len(self.locality_hints)} node ids for n={self.n} splits; "
                "pass one for each split"
            )

    @classmethod
    def check_without_n(cls, options: dict[str, Any]) -> None:
        """Check options for which Ray Train will give the number and places of the splits."""
        known = [field.name for field in fields(cls) if field.name not in ("n", "locality_hints")]
        if unknown := sorted(set(options) - set(known)):
            raise TypeError(f"unknown options {unknown}; the options are {', '.join(known)}")
        cls(whole_number("replicas", options.get("replicas", 1)), **options)

    @property
    def layout(self) -> Layout:
        shards = self.n // self.replicas
        return Layout(
            shards, self.multiple_of, self.remainder, self.rows_per_split, self.interleave
        )

    @property
    def nodes(self) -> Sequence[str]:
        """Each split's node, or nothing where the nodes make no difference to the dealing."""
        hints = [] if self.locality_hints is None else list(self.locality_hints)
        return hints if len(set(hints)) > 1 and not (self.deterministic or self.interleave) else []
