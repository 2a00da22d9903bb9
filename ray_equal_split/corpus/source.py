"""`Source`: the files of one source, and what the user says about them."""

import math
import numbers
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from .._common.checks import check_fields, column_name, one_of, whole_number
from .files.file import Declared
from .files.names import FORMATS
from .files.stores import without_secrets

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True, repr=False)
class Source:
    """Files together with how to read them. Pass it to `read_corpus` in place of the paths.

    >>> Source("train.bin", dtype="uint16", end_token=50256)
    Source(['train.bin'], dtype='uint16', end_token=50256)

    Args:
        paths: A file, folder, glob or URL, or a list of them.
        format: By default it follows from each file's suffix. `"text"` is one document a file,
            and `"lines"` one for each line that is not blank; both give the column `text`. The
            others are `"megatron"`, `"datatrove"`, `"parquet"`, `"arrow"`, `"json"` and `"csv"`.
        field: The key of a JSON object under which the rows lie.
        dtype: The files are flat token ids of this type. A file that states its type needs none.
        end_token: The id that ends each document of flat tokens.
        start_token: The id that begins each. It may be given with `end_token`, and be the same id.
        max_passes: Under `weights`, the source stops after this many passes over its rows, and
            the others share its weight.
    """

    paths: Paths
    _: KW_ONLY
    format: str | None = None
    field: str | None = None
    dtype: Any = None
    end_token: int | None = None
    start_token: int | None = None
    max_passes: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "paths", self.locations)
        check_fields(self, _format, "format")
        check_fields(self, column_name, "field")
        check_fields(self, _integer_type, "dtype")
        check_fields(self, whole_number, "end_token", "start_token", least=0)
        check_fields(self, _passes, "max_passes")
        if self.declared.is_flat and (self.format or self.field):
            raise ValueError(
                "dtype=, end_token= and start_token= say that the files are flat tokens, which "
                "have no format= or field=; leave out one or the other"
            )
        if self.field and self.format not in (None, "json"):
            raise ValueError(f"field= names a key of a JSON object, but format={self.format!r}")

    @property
    def locations(self) -> list[str]:
        """`paths`, as a sorted list of strings."""
        return _paths(self.paths)

    @property
    def declared(self) -> Declared:
        return Declared(self.format, self.field, self.dtype, self.end_token, self.start_token)

    def __repr__(self) -> str:
        given = {name: value for name, value in vars(self).items() if value is not None}
        del given["paths"]
        options = "".join(f", {name}={value!r}" for name, value in given.items())
        return f"Source({list(map(without_secrets, self.locations))}{options})"


def as_source(given: Any) -> Source:
    """What a user has passed for one source. `Source`s in a list must agree on their options."""
    if isinstance(given, Source):
        return given
    items = list(given) if isinstance(given, list | tuple | set) else []
    if not any(isinstance(item, Source) for item in items):
        return Source(given)
    sources = list(map(as_source, items))
    if len({(source.declared, source.max_passes) for source in sources}) > 1:
        raise ValueError(
            f"the files of one source are all read in one way, and {sources!r:.200} differ; name "
            "each of them, as in {name: Source(...)}"
        )
    return replace(sources[0], paths=[path for source in sources for path in source.locations])


def _paths(given: Any) -> list[str]:
    paths = list(given) if isinstance(given, list | tuple | set) else [given]
    if not paths or not all(isinstance(path, str | os.PathLike) and path for path in paths):
        raise TypeError(
            "a source must be a file, folder, glob or URL, or a list of them, not "
            f"{without_secrets(repr(given)):.80}"
        )
    return sorted(map(os.fspath, paths))


def _format(option: str, given: Any) -> str:
    name = str(given).lower()
    return one_of(option, "json" if name == "jsonl" else name, tuple(FORMATS))


def _integer_type(_: str, given: Any) -> str:
    try:
        dtype = np.dtype(given)
    except TypeError:
        dtype = np.dtype(object)
    if dtype.kind not in "iu" or not dtype.isnative:
        raise ValueError(f'dtype must be a little-endian integer, such as "uint16", not {given!r}')
    return dtype.name


def _passes(_: str, given: Any) -> float:
    if isinstance(given, bool) or not isinstance(given, numbers.Real):
        raise TypeError(f"max_passes must be a number, not {given!r}")
    passes = float(given)
    if not (math.isfinite(passes) and passes > 0):
        raise ValueError(f"max_passes must be above 0, not {given!r}; the weight 0 reads nothing")
    return int(passes) if passes.is_integer() else passes
