"""The packing options, checked once."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass

ALGORITHMS = ("ffd", "tight")
OVERLONG = ("error", "drop", "truncate", "split")


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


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

    def __post_init__(self) -> None:
        for name in ("max_length", "window", "align"):
            check_count(name, getattr(self, name))
        for name in ("max_sequences", "balance"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        check_count("seed", self.seed, least=0)
        check_choice("algorithm", self.algorithm, ALGORITHMS)
        check_choice("overlong", self.overlong, OVERLONG)
        if self.align > self.max_length:
            raise ValueError(f"align={self.align} exceeds max_length={self.max_length}")
        if self.balance and self.balance > self.window:
            raise ValueError(
                f"a window of {self.window} sequences cannot fill a run of balance={self.balance} "
                "packs; raise window"
            )
        if isinstance(self.per_sequence, str):
            raise TypeError(f"per_sequence takes a list of names, such as [{self.per_sequence!r}]")
        if self.column in self.per_sequence:
            raise ValueError(f"the token column {self.column!r} cannot be in per_sequence")

    @property
    def capacity(self) -> int:
        """What a pack can fill: `max_length`, rounded down to a multiple of `align`."""
        return int(min(self.max_length, 2**62) // self.align * self.align)
