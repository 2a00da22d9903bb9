"""The packing options, checked once."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .._common.checks import (
    check_fields,
    column_name,
    column_names,
    one_of,
    true_or_false,
    whole_number,
)

BIN_PACKING = ("ffd", "tight")
ALGORITHMS = (*BIN_PACKING, "concat", "bucket")
OVERLONG = ("error", "drop", "truncate", "truncate_left", "split")


@dataclass(frozen=True)
class PackOptions:
    """What `pack`, `Packer` and `estimate` have in common. `pack` describes each option."""

    max_length: int
    column: str = "input_ids"
    algorithm: str = "ffd"
    overlong: str = "error"
    window: int = 10_000
    align: int = 1
    max_sequences: int | None = None
    shuffle: bool = True
    seed: int = 0
    balance: int | None = None
    per_sequence: Sequence[str] = ()
    budgets: Mapping[str, int] = field(default_factory=dict)
    unpad: bool = False
    share_prefix: bool = False

    def __post_init__(self) -> None:
        check_fields(self, whole_number, "max_length")
        check_fields(self, whole_number, "window", "max_sequences", "balance", most=sys.maxsize)
        check_fields(self, whole_number, "align", most=2**31 - 1)
        check_fields(self, whole_number, "seed", least=0)
        check_fields(self, column_name, "column")
        check_fields(self, column_names, "per_sequence")
        check_fields(self, _budgets, "budgets")
        object.__setattr__(self, "shuffle", self.shuffle is not None and self.shuffle)
        check_fields(self, true_or_false, "shuffle", "unpad", "share_prefix")
        one_of("algorithm", self.algorithm, ALGORITHMS)
        one_of("overlong", self.overlong, OVERLONG)
        if self.align > self.max_length:
            raise ValueError(f"align={self.align} exceeds max_length={self.max_length}")
        if self.balance and self.balance > self.window:
            raise ValueError(
                f"a window of {self.window} sequences cannot fill a run of balance={self.balance} "
                "packs; raise window"
            )
        if self.column in self.per_sequence:
            raise ValueError(f"the token column {self.column!r} cannot be in per_sequence")
        if self.column in self.budgets:
            raise ValueError(f"the token column {self.column!r} has the budget max_length already")
        refused = {
            "concat": ("balance", "max_sequences", "budgets", "share_prefix"),
            "bucket": ("balance", "share_prefix"),
        }
        for name in refused.get(self.algorithm, ()):
            if getattr(self, name):
                raise ValueError(
                    f'{name} does not work with algorithm="{self.algorithm}"; use "ffd" or "tight"'
                )

    def __hash__(self) -> int:
        return hash(repr(self))

    @property
    def capacity(self) -> int:
        """What a pack can fill: `max_length`, rounded down to a multiple of `align`."""
        return int(min(self.max_length, 2**62) // self.align * self.align)


def _budgets(_: str, given: object) -> dict[str, int]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f'budgets must be {{column: most}}, such as {{"images": 8}}, not {given!r}')
    return {
        column_name("each key of budgets", name): whole_number(
            f"budgets[{name!r}]", most, most=2**40
        )
        for name, most in (given or {}).items()
    }
