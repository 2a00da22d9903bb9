"""The options of `read_corpus`, checked once."""

import copy
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._common.checks import column_name, column_names, one_of, true_or_false, whole_number
from .formats import Wanted
from .formats.storage import without_secrets
from .mixture import WeightSchedule

UNNAMED = "data"  # The name of a corpus's only source, if it was given none.

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class CorpusOptions:
    """`read_corpus` describes each option. Afterwards `weights` is a schedule, or None."""

    sources: dict[str, list[str]] = field(repr=False)  # A URL may hold a secret.
    weights: WeightSchedule | None = None
    tokens: int | None = None
    seed: int = 0
    shuffle: bool = True
    columns: tuple[str, ...] | None = None
    column: str = "input_ids"
    chunk_bytes: int = 128 << 20
    provenance: bool = False
    filesystem: Any = None
    task_options: dict[str, Any] = field(default_factory=dict)
    damaged: str = "error"

    def __post_init__(self) -> None:
        sources = _sources(self.sources)
        checked = {
            "sources": sources,
            "weights": None if self.weights is None else _schedule(self.weights, list(sources)),
            "tokens": None if self.tokens is None else whole_number("tokens", self.tokens),
            "seed": whole_number("seed", self.seed, least=0),
            "shuffle": true_or_false("shuffle", self.shuffle),
            "columns": None if self.columns is None else column_names("columns", self.columns),
            "column": column_name("column", self.column),
            "chunk_bytes": whole_number("chunk_bytes", self.chunk_bytes, most=2**62),
            "provenance": true_or_false("provenance", self.provenance),
        }
        one_of("damaged", self.damaged, ("error", "skip"))
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.tokens and not self.weights:
            raise ValueError(
                "tokens= is the length of an epoch under weights=; without weights an epoch has "
                "every row once"
            )
        if self.columns is not None and len(set(self.columns)) < max(1, len(self.columns)):
            raise ValueError(f"columns must name one or more columns, each once: {self.columns}")

    def with_task_options(self, more: dict[str, Any]) -> "CorpusOptions":
        options = copy.copy(self)  # Not `replace`: checking the weights again could round them.
        object.__setattr__(options, "task_options", self.task_options | more)
        return options

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.columns, self.column, skips=self.damaged == "skip")


def _sources(given: Any) -> dict[str, list[str]]:
    """Each source's paths, by name. The order in which they were given does not matter."""
    named = given if isinstance(given, Mapping) else {UNNAMED: given}
    if not named:
        raise ValueError("sources is empty")
    sources = {}
    for name, paths in named.items():
        column_name("the name of a source", name)
        paths = list(paths) if isinstance(paths, list | tuple | set) else [paths]
        if not paths or not all(isinstance(path, str | os.PathLike) and path for path in paths):
            raise TypeError(
                f"source {name!r} must be a file, folder, glob or URL, or a list of them, not "
                f"{without_secrets(repr(named[name])):.80}"
            )
        sources[name] = sorted(map(os.fspath, paths))
    return dict(sorted(sources.items()))


def _schedule(weights: Any, names: list[str]) -> WeightSchedule:
    if isinstance(weights, Mapping):
        return [(0, _shares(weights, names, complete=True))]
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
    _shares(dict.fromkeys((name for _, shares in phases for name in shares), 1), names, True)
    shares = (_shares(shares, names, complete=False) for _, shares in phases)
    return list(zip(starts, shares, strict=True))


def _shares(weights: Mapping[str, Any], names: list[str], complete: bool) -> dict[str, float]:
    if unknown := [name for name in weights if name not in names]:
        raise ValueError(f"weights names {unknown}, but the sources are {names}")
    if complete and (missing := [name for name in names if name not in weights]):
        raise ValueError(f"weights has no share for the sources {missing}; 0 leaves one out")
    for name, share in weights.items():
        is_number = isinstance(share, numbers.Real) and not isinstance(share, bool)
        if not (is_number and math.isfinite(share) and share >= 0):
            raise ValueError(f"weights[{name!r}] must be a number of 0 or more, not {share!r}")
    if not (total := math.fsum(weights.values())):
        raise ValueError(f"weights must have a share above 0, not {dict(weights)}")
    # Rounded, so that 3 : 7 and 0.3 : 0.7 are the same mixture.
    return {name: round(float(weights.get(name, 0)) / total, 12) for name in names}
