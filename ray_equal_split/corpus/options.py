"""The options of `read_corpus`, checked once."""

import copy
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .._common.checks import (
    check_fields,
    column_name,
    column_names,
    one_of,
    true_or_false,
    whole_number,
)
from .._common.names import PROVENANCE
from .formats.base import Wanted
from .source import Source, as_source

WeightSchedule = list[tuple[int, dict[str, float]]]

UNNAMED = "data"  # The name of a corpus's only source, if it was given none.


@dataclass(frozen=True)
class CorpusOptions:
    """`read_corpus` describes each option.

    Afterwards `weights` is a schedule, or None. The holdout has neither that nor `tokens`, since it
    gives each of its rows once. With `task_options=None`, this process does all the work.
    """

    sources: dict[str, Source]
    weights: WeightSchedule | None = None
    tokens: int | None = None
    seed: int = 0
    shuffle: bool = True
    columns: tuple[str, ...] | None = None
    column: str = "input_ids"
    chunk_bytes: int = 128 << 20
    provenance: bool | str = False
    filesystem: Any = None
    task_options: dict[str, Any] | None = field(default_factory=dict)
    damaged: str = "error"
    holdout: float | None = None
    part: str = "train"
    unit: str = "tokens"

    def __post_init__(self) -> None:
        check_fields(self, _sources, "sources")
        check_fields(self, _schedule, "weights", sources=list(self.sources))
        check_fields(self, whole_number, "tokens")
        check_fields(self, whole_number, "seed", least=0)
        check_fields(self, whole_number, "chunk_bytes", most=2**62)
        check_fields(self, true_or_false, "shuffle")
        check_fields(self, _provenance, "provenance")
        check_fields(self, column_names, "columns")
        check_fields(self, column_name, "column")
        check_fields(self, _holdout, "holdout")
        one_of("unit", self.unit, ("tokens", "bytes"))
        one_of("damaged", self.damaged, ("error", "skip"))
        if one_of("part", self.part, ("train", "holdout")) == "holdout":
            if self.holdout is None:
                raise ValueError(
                    'part="holdout" needs the share of rows that is kept out of training, such '
                    "as holdout=0.01"
                )
            vars(self).update(weights=None, tokens=None)
        if self.tokens and not self.weights:
            raise ValueError(
                "tokens= is the length of an epoch under weights=; without weights an epoch has "
                "every row once"
            )
        if self.max_passes and not self.weights:
            raise ValueError(
                f"max_passes limits the sources {list(self.max_passes)} under weights=; without "
                "weights an epoch has every row once"
            )
        if self.columns is not None and len(set(self.columns)) < max(1, len(self.columns)):
            raise ValueError(f"columns must name one or more columns, each once: {self.columns}")

    def changed(self, **values: Any) -> "CorpusOptions":
        options = copy.copy(self)  # Not `replace`: checking the weights again could round them.
        vars(options).update(values)
        return options

    def with_weights(self, weights: Mapping[str, float]) -> "CorpusOptions":
        if self.part != "train":
            raise ValueError("the holdout gives each of its rows once, so it takes no weights")
        return self.changed(weights=_schedule("weights", weights, list(self.sources)))

    @property
    def provenance_columns(self) -> tuple[str, ...]:
        return PROVENANCE[:1] if self.provenance == "source" else PROVENANCE * bool(self.provenance)

    @property
    def numbers_rows(self) -> bool:
        """Whether the index must know each piece's first row, which may take a read of its file."""
        return self.provenance is True

    @property
    def max_passes(self) -> dict[str, float]:
        """Of the sources that have a limit. It is one on training, and not on the holdout."""
        sources = self.sources.items() if self.part == "train" else ()
        return {name: source.max_passes for name, source in sources if source.max_passes}

    @property
    def wanted(self) -> Wanted:
        skips = self.damaged == "skip"
        return Wanted(self.columns, self.column, skips=skips, chunk_bytes=self.chunk_bytes)


def _sources(_: str, given: Any) -> dict[str, Source]:
    """Each source, by name. The order in which they were given does not matter."""
    named = given if isinstance(given, Mapping) else {UNNAMED: given}
    if not named:
        raise ValueError("sources is empty")
    sources = {}
    for name, source in named.items():
        column_name("the name of a source", name)
        try:
            sources[name] = as_source(source)
        except TypeError as error:
            raise TypeError(str(error).replace("a source", f"source {name!r}", 1)) from None
    return dict(sorted(sources.items()))


def _provenance(name: str, value: Any) -> bool | str:
    if isinstance(value, str):
        return one_of(name, value, ("source",))
    return true_or_false(name, value)


def _holdout(_: str, share: Any) -> float:
    if isinstance(share, bool) or not isinstance(share, numbers.Real):
        raise TypeError(f"holdout must be a share of the rows, such as 0.001, not {share!r}")
    if not 0 < float(share) < 1:
        raise ValueError(f"holdout must be a share above 0 and below 1, not {share!r}")
    return float(share)


def _schedule(_name: str, weights: Any, sources: list[str]) -> WeightSchedule:
    if isinstance(weights, Mapping):
        return [(0, _shares(weights, sources, complete=True))]
    try:
        phases = [(start, shares) for start, shares in weights if isinstance(shares, Mapping)]
        if not phases or len(phases) != len(weights):
            raise ValueError
    except (TypeError, ValueError):
        raise TypeError(
            f"weights must be {{name: share}} or [(from_token, {{name: share}}), ...], not "
            f"{weights!r:.80}"
        ) from None
    starts = [whole_number("from_token in weights", start, least=0) for start, _ in phases]
    if starts[0] or starts != sorted(set(starts)):
        raise ValueError(f"a schedule of weights must start at token 0 and ascend, not {starts}")
    _shares(dict.fromkeys((name for _, shares in phases for name in shares), 1), sources, True)
    shares = (_shares(shares, sources, complete=False) for _, shares in phases)
    return list(zip(starts, shares, strict=True))


def _shares(weights: Mapping[str, Any], names: list[str], complete: bool) -> dict[str, float]:
    if unknown := [name for name in weights if name not in names]:
        raise ValueError(f"weights names {unknown}, but the sources are {names}")
    if complete and (missing := [name for name in names if name not in weights]):
        raise ValueError(
            f"weights has no share for the sources {missing}. To leave a source out, give it the "
            "weight 0"
        )
    for name, share in weights.items():
        is_number = isinstance(share, numbers.Real) and not isinstance(share, bool)
        if not (is_number and math.isfinite(share) and share >= 0):
            raise ValueError(f"weights[{name!r}] must be a number of 0 or more, not {share!r}")
    if not (total := math.fsum(weights.values())):
        raise ValueError(f"weights must have a share above 0, not {dict(weights)}")
    # Rounded, so that 3 : 7 and 0.3 : 0.7 are the same mixture.
    return {name: round(float(weights.get(name, 0)) / total, 12) for name in names}
