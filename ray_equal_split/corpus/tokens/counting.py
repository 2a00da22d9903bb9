"""Counts a source's tokens on whole pieces, if a sample of single rows was not accurate enough."""

import functools

import numpy as np
import pyarrow as pa

from ..._common.arrow import lengths_of
from ..._common.chance import permutation, random_key
from ..._common.runs import offsets_of
from ..chunk.recipe import Recipe
from ..index.pieces import Piece
from ..index.source_index import SourceIndex
from ..options import CorpusOptions
from ..order.chunks import Stretch
from .sample import Measured, map_pieces

_MOST_DOUBT = 0.01  # Of any share, at two standard errors.
_GOOD_ERROR = 0.01  # If every source's count is this good, so is every share.
_FIRST_PIECES = 64


def most_doubtful(measured: dict[str, Measured], options: CorpusOptions) -> str | None:
    """The source to count better, if any share may be off by over a point."""
    names = list(options.sources)
    if not options.weights or options.unit == "bytes":
        return None
    if any(measured[name].tokens is None for name in names):
        return None
    errors = np.array([measured[name].error for name in names])
    shares = np.array([[given[name] for name in names] for _, given in options.weights])
    own = (shares * errors) ** 2
    others = np.maximum(0, own.sum(axis=1, keepdims=True) - own)
    doubt = 2 * np.sqrt(own * (1 - shares) ** 2 + shares**2 * others).max()
    worst = int((own.max(axis=0) * (errors > _GOOD_ERROR)).argmax())
    return names[worst] if doubt > _MOST_DOUBT and errors[worst] > _GOOD_ERROR else None


def count(index: SourceIndex, recipe: Recipe, options: CorpusOptions) -> tuple[int, float]:
    """A source's tokens and their relative error, from twice as many pieces until that is small."""
    firsts = offsets_of(index.units["pieces"])
    order = permutation(int(firsts[-1]), random_key(options.seed, index.name, "count"))
    units = firsts.searchsorted(order, "right") - 1
    lengths = (index.sizes / index.units["pieces"])[units]
    source = Stretch(index.name, index.schema, [])
    run = functools.partial(_tokens_in, recipe, source)
    tokens, error = list[int](), 1.0
    while error > _GOOD_ERROR:
        drawn = range(len(tokens), min(len(order), max(_FIRST_PIECES, 2 * len(tokens))))
        pieces = [index.piece(units[n], int(order[n] - firsts[units[n]])) for n in drawn]
        tokens += map_pieces(run, source._replace(pieces=pieces), recipe, options)
        rate = sum(tokens) / sum(lengths[: len(tokens)].tolist())
        unread = 1 - len(tokens) / len(order)
        spread = np.linalg.norm(np.array(tokens) - rate * lengths[: len(tokens)])
        error = float(unread**0.5 * (spread / sum(tokens) if rate else np.inf)) if unread else 0.0
    return round(rate * int(index.sizes.sum())), error


def _tokens_in(recipe: Recipe, source: Stretch, piece: Piece, table: pa.Table) -> int:
    place_of = recipe.reader(source._replace(pieces=[piece])).place_of
    made = recipe.run_stages(table, source.name, place_of, recipe.stages)
    return int(lengths_of(made[recipe.wanted.tokens]).sum()) if len(made) else 0
