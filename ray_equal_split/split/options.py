"""The options of `streaming_split`, checked once."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, fields
from itertools import chain
from typing import Any, Literal

from .._common.checks import (
    check_fields,
    column_name,
    known_options,
    one_of,
    true_or_false,
    whole_number,
)
from .dealing.layout import Layout

# The only values that these options may have under `equal=False`, which are also their defaults.
_WITHOUT_EQUALITY = {
    "remainder": "drop",
    "padding_column": None,
    "multiple_of": 1,
    "replicas": 1,
    "rows_per_split": None,
    "epoch_rows": None,
    "deterministic": False,
    "interleave": False,
    "global_batch": None,
}
_UNDER_GLOBAL_BATCH = {
    "remainder": "pad",
    "deterministic": True,
    "interleave": True,
    "multiple_of": 1,
    "rows_per_split": None,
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
        counts = "n", "multiple_of", "rows_per_split", "max_lag_bytes", "global_batch"
        check_fields(self, whole_number, *counts)
        check_fields(self, true_or_false, "equal", "deterministic", "interleave")
        check_fields(self, true_or_false, "prefetch_next_epoch")
        for name, usual in () if self.equal else _WITHOUT_EQUALITY.items():
            if (value := getattr(self, name)) not in (None, usual):
                raise ValueError(f"{name}={value!r} needs equal splits; pass equal=True")
        for name in ("remainder", "deterministic", "interleave"):
            if getattr(self, name) is None:
                usuals = _UNDER_GLOBAL_BATCH if self.global_batch else _WITHOUT_EQUALITY
                self._set(name, usuals[name])
        if self.global_batch:
            self._follow_global_batch()

        one_of("remainder", self.remainder, ("drop", "pad"))
        check_fields(self, column_name, "padding_column")
        if self.padding_column and self.remainder != "pad":
            raise ValueError(
                "padding_column marks the padding rows, and there are none unless you pass "
                'remainder="pad" too'
            )
        if not isinstance(self.epoch_rows, str):
            check_fields(self, whole_number, "epoch_rows")
        elif self.epoch_rows != "count":
            raise ValueError(f'epoch_rows must be an integer or "count", not {self.epoch_rows!r}')
        if self.epoch_rows and self.rows_per_split:
            raise ValueError("epoch_rows and rows_per_split both fix an epoch's length; pass one")
        check_fields(self, _replicas, "replicas", n=self.n)
        if (self.rows_per_split or 0) % self.multiple_of:
            raise ValueError(
                f"rows_per_split={self.rows_per_split} must be a multiple of "
                f"multiple_of={self.multiple_of}"
            )
        check_fields(self, _hints, "locality_hints", n=self.n)

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _follow_global_batch(self) -> None:
        for name, value in _UNDER_GLOBAL_BATCH.items():
            if getattr(self, name) != value:
                raise ValueError(
                    f"{name}={getattr(self, name)!r} contradicts global_batch, which alone says "
                    "which rows a step has; leave it out"
                )
        self._set("padding_column", self.padding_column or "repeat")
        self._set("epoch_rows", self.epoch_rows or "count")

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
        hints = self.locality_hints or []
        return hints if len(set(hints)) > 1 and not (self.deterministic or self.interleave) else []


def _replicas(option: str, given: Any, n: int) -> int | tuple[tuple[int, ...], ...]:
    if not isinstance(given, list | tuple):
        if n % (copies := whole_number(option, given)):
            raise ValueError(f"n={n} must be a multiple of replicas={given}")
        return copies
    groups = _groups(given)
    if sorted(chain(*groups)) != list(range(n)) or len(set(map(len, groups))) > 1:
        raise ValueError(
            f"replicas must be lists of one length that name each of the {n} splits once, "
            f"not {given!r:.200}"
        )
    return groups


def _hints(_: str, hints: Any, n: int) -> list[str]:
    if isinstance(hints, str) or not isinstance(hints, Collection):
        raise TypeError(f"locality_hints must be a list of node ids, not {hints!r}")
    if len(hints) != n:
        raise ValueError(
            f"locality_hints has {len(hints)} node ids for n={n} splits; pass one for each split"
        )
    if not all(isinstance(hint, Hashable) for hint in hints):
        raise TypeError(f"locality_hints must be node ids, not {hints!r:.80}")
    return list(hints)


def _groups(replicas: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
    if not (replicas and all(isinstance(group, list | tuple) for group in replicas)):
        raise TypeError(f"replicas must be a number, or lists of splits, not {replicas!r:.80}")
    return tuple(
        tuple(whole_number("each replica", n, least=0) for n in group) for group in replicas
    )
