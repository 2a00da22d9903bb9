"""The options of `streaming_split`, checked once."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from .._common.checks import column_name, known_options, one_of, true_or_false, whole_number
from .dealing.layout import Layout

_NEED_EQUALITY = (
    "remainder",
    "padding_column",
    "multiple_of",
    "replicas",
    "rows_per_split",
    "epoch_rows",
    "deterministic",
    "interleave",
)


@dataclass(frozen=True)
class SplitOptions:
    """`streaming_split` describes each option."""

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
    epoch_rows: int | Literal["count"] | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is int or (field.type == int | None and value is not None):
                object.__setattr__(self, name, whole_number(name, value))
            elif field.type is bool:
                object.__setattr__(self, name, true_or_false(name, value))
            if not self.equal and name in _NEED_EQUALITY and value != field.default:
                raise ValueError(f"{name}={value!r} needs equal splits; pass equal=True")

        one_of("remainder", self.remainder, ("drop", "pad"))
        if self.padding_column is not None:
            column_name("padding_column", self.padding_column)
            if self.remainder != "pad":
                raise ValueError('padding_column marks repeated rows; pass remainder="pad" too')
        if isinstance(self.epoch_rows, str):
            if self.epoch_rows != "count":
                raise ValueError(
                    f'epoch_rows must be an integer or "count", not {self.epoch_rows!r}'
                )
        elif self.epoch_rows is not None:
            object.__setattr__(self, "epoch_rows", whole_number("epoch_rows", self.epoch_rows))
        if self.epoch_rows and self.rows_per_split:
            raise ValueError("epoch_rows and rows_per_split both fix an epoch's length; pass one")
        if self.n % self.replicas:
            raise ValueError(f"n={self.n} must be a multiple of replicas={self.replicas}")
        if (self.rows_per_split or 0) % self.multiple_of:
            raise ValueError(
                f"rows_per_split={self.rows_per_split} must be a multiple of "
                f"multiple_of={self.multiple_of}"
            )
        if self.locality_hints is not None:
            self._check_hints(self.locality_hints)

    def _check_hints(self, hints: Any) -> None:
        if isinstance(hints, str) or not isinstance(hints, Collection):
            raise TypeError(f"locality_hints must be a list of node ids, not {hints!r}")
        if len(hints) != self.n:
            raise ValueError(
                f"locality_hints has {len(hints)} node ids for n={self.n} splits; pass one for "
                "each split"
            )
        try:
            set(hints)
        except TypeError:
            raise TypeError(f"locality_hints must be node ids, not {hints!r:.80}") from None

    @classmethod
    def check_without_n(cls, options: dict[str, Any]) -> None:
        """Check options for which Ray Train will give the number and places of the splits."""
        known = [field.name for field in fields(cls) if field.name not in ("n", "locality_hints")]
        known_options(options, known)
        cls(whole_number("replicas", options.get("replicas", 1)), **options)

    @property
    def layout(self) -> Layout:
        return Layout(
            self.n // self.replicas,
            self.multiple_of,
            self.remainder,
            self.rows_per_split,
            self.interleave,
            None if isinstance(self.epoch_rows, str) else self.epoch_rows,
        )

    @property
    def is_ordered(self) -> bool:
        """Whether its pipelines keep their order. A count holds only for a run that repeats it."""
        return self.deterministic or self.epoch_rows == "count"

    @property
    def nodes(self) -> Sequence[str]:
        """Each split's node, or nothing where the nodes make no difference to the dealing."""
        hints = [] if self.locality_hints is None else list(self.locality_hints)
        return hints if len(set(hints)) > 1 and not (self.deterministic or self.interleave) else []
