"""The options of `streaming_split`, checked once."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from itertools import chain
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
    "global_batch",
)
# Each with its default, and with what a `global_batch` makes it.
_IMPLIED = {
    "remainder": ("drop", "pad"),
    "deterministic": (False, True),
    "interleave": (False, True),
}


@dataclass(frozen=True)
class SplitOptions:
    """`streaming_split` describes each option."""

    n: int
    equal: bool = True
    locality_hints: Sequence[str] | None = None
    remainder: str | None = None
    padding_column: str | None = None
    multiple_of: int = 1
    replicas: int | Sequence[Sequence[int]] = 1
    rows_per_split: int | None = None
    deterministic: bool | None = None
    interleave: bool | None = None
    prefetch_next_epoch: bool = False
    max_lag_bytes: int | None = None
    epoch_rows: int | Literal["count"] | None = None
    global_batch: int | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is int or (field.type == int | None and value is not None):
                self._set(name, whole_number(name, value))
            elif field.type is bool or (field.type == bool | None and value is not None):
                self._set(name, true_or_false(name, value))
            usual = field.default, _IMPLIED.get(name, [field.default])[0]
            if not self.equal and name in _NEED_EQUALITY and value not in usual:
                raise ValueError(f"{name}={value!r} needs equal splits; pass equal=True")
        for name, defaults in _IMPLIED.items():
            if getattr(self, name) is None:
                self._set(name, defaults[bool(self.global_batch)])
        if self.global_batch:
            self._follow_global_batch()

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
            self._set("epoch_rows", whole_number("epoch_rows", self.epoch_rows))
        if self.epoch_rows and self.rows_per_split:
            raise ValueError("epoch_rows and rows_per_split both fix an epoch's length; pass one")
        self._check_replicas(self.replicas)
        if (self.rows_per_split or 0) % self.multiple_of:
            raise ValueError(
                f"rows_per_split={self.rows_per_split} must be a multiple of "
                f"multiple_of={self.multiple_of}"
            )
        if self.locality_hints is not None:
            self._check_hints(self.locality_hints)

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _follow_global_batch(self) -> None:
        needed = {name: implied for name, (_, implied) in _IMPLIED.items()}
        for name, value in (needed | {"multiple_of": 1, "rows_per_split": None}).items():
            if getattr(self, name) != value:
                raise ValueError(
                    f"{name}={getattr(self, name)!r} contradicts global_batch, which alone says "
                    "which rows a step has; leave it out"
                )
        self._set("padding_column", self.padding_column or "repeat")
        self._set("epoch_rows", self.epoch_rows or "count")

    def _check_replicas(self, given: Any) -> None:
        if not isinstance(given, list | tuple):
            self._set("replicas", whole_number("replicas", given))
            if self.n % given:
                raise ValueError(f"n={self.n} must be a multiple of replicas={given}")
            return
        groups = _groups(given)
        if sorted(chain(*groups)) != list(range(self.n)) or len(set(map(len, groups))) > 1:
            raise ValueError(
                f"replicas must be lists of one length that name each of the {self.n} splits once, "
                f"not {given!r:.200}"
            )
        self._set("replicas", groups)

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
        replicas = options.get("replicas", 1)
        is_listed = isinstance(replicas, list | tuple)
        n = sum(map(len, _groups(replicas))) if is_listed else whole_number("replicas", replicas)
        cls(n, **options)

    @property
    def copies(self) -> int:
        """How many splits get the rows of one shard."""
        return self.replicas if isinstance(self.replicas, int) else len(self.replicas[0])

    def shard_of(self, split: int) -> int:
        if isinstance(self.replicas, int):
            return split // self.replicas
        return next(shard for shard, group in enumerate(self.replicas) if split in group)

    @property
    def layout(self) -> Layout:
        return Layout(
            self.n // self.copies,
            self.multiple_of,
            str(self.remainder),
            self.rows_per_split,
            bool(self.interleave),
            None if isinstance(self.epoch_rows, str) else self.epoch_rows,
            self.global_batch,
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


def _groups(replicas: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
    if not (replicas and all(isinstance(group, list | tuple) for group in replicas)):
        raise TypeError(f"replicas must be a number, or lists of splits, not {replicas!r:.80}")
    return tuple(
        tuple(whole_number("each replica", n, least=0) for n in group) for group in replicas
    )
