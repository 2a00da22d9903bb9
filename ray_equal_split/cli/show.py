"""Prints examples as a model sees them, and marks the tokens that are in the loss."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby, islice, pairwise
from typing import Any, TextIO

import numpy as np

from .._common.names import IGNORED, LABELS, PART_LENGTHS
from ..corpus.corpus import Corpus
from ..corpus.index.heads import heads
from ..corpus.options import UNNAMED
from ..text.tokenizer import ExampleTokenizer

_COLOUR, _MARKERS = ("\x1b[32m", "\x1b[0m"), ("[[", "]]")


def show(corpus: Corpus, examples: ExampleTokenizer, count: int, out: TextIO) -> None:
    tokenizer, by_turn = examples.tokenizer, examples.options.train_on == "each"
    in_colour = out.isatty() and not os.environ.get("NO_COLOR")
    before, after = _COLOUR if in_colour else _MARKERS
    print(f"Scored tokens look {before}like this{after}.\n", file=out)
    for place, row in islice(_first_examples(corpus, examples), count):
        lengths = row.get(PART_LENGTHS) or [len(row["input_ids"])]
        sides = [f", part {number}" for number in range(len(lengths))] if len(lengths) > 1 else [""]
        if len(lengths) == 2 and not by_turn:
            sides = [", chosen", ", rejected"]
        for side, (start, stop) in zip(
            sides, pairwise(accumulate(lengths, initial=0)), strict=True
        ):
            labels = row[LABELS][start:stop]
            scored = sum(label != IGNORED for label in labels)
            print(f"{_escaped(place)}{side}: {len(labels):,} tokens, {scored:,} scored", file=out)
            runs = _runs(tokenizer, row["input_ids"][start:stop], labels)
            text = "".join(before + _escaped(t) + after if on else _escaped(t) for on, t in runs)
            encoding = out.encoding or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), end="\n\n", file=out)


def _first_examples(corpus: Corpus, examples: ExampleTokenizer) -> Iterator[tuple[str, Any]]:
    index = corpus.indexes[UNNAMED]
    for number in range(len(index.files)):
        for file, rows, table in heads(index, corpus.recipe.wanted, [number]):
            tokens, problems = examples.encode(table)
            places = (f"{file.name}: row {row}" for row in np.delete(rows, list(problems)))
            yield from zip(places, tokens.to_pylist(), strict=True)


def _runs(tokenizer: Any, tokens: list[int], labels: list[int]) -> Iterable[tuple[bool, str]]:
    """Each run's text. It is decoded with all before it, or it could lose a leading space."""
    end, done = 0, 0
    for scored, run in groupby(label != IGNORED for label in labels):
        end += len(list(run))
        text = tokenizer.decode(tokens[:end], clean_up_tokenization_spaces=False)
        yield scored, text[done:]
        done = len(text)


def _escaped(text: str) -> str:
    """Data must not steer the terminal, and every character that a model sees should show."""
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    escaped = (ascii(c)[1:-1] if unicodedata.category(c) in hidden else c for c in text)
    return "".join(escaped)
