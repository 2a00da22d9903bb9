"""Finds the tokens that are in the loss, and adds start and end tokens to plain text."""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np

from ..._common.names import IGNORED
from ..._common.runs import offsets_of, ranges
from ..render.renderer import Rendered
from .encoder import Encoded, Encoder


class Tokens(NamedTuple):
    """Sequences end to end. Where all is scored, `labels` is the same array as `ids`."""

    ids: np.ndarray
    labels: np.ndarray
    lengths: np.ndarray


def documents_to_tokens(texts: Sequence[str], encoder: Encoder, fast: bool) -> Tokens:
    """Plain texts, of which all is scored."""
    encoded = encoder.encode(_trimmed(texts, encoder), fast)
    (ids, lengths), _ = _with_ends(encoded, np.ones(len(texts), bool), encoder)
    return Tokens(ids, ids, lengths)


def to_tokens(sequences: Sequence[Rendered], encoder: Encoder, fast: bool) -> Tokens:
    is_plain = np.array([sequence.is_plain for sequence in sequences], bool)
    texts = [sequence.text for sequence in sequences]
    for number in np.flatnonzero(is_plain).tolist():
        (texts[number],) = _trimmed([texts[number]], encoder)
    edges = [list(chain.from_iterable(sequence.scored or ())) for sequence in sequences]
    if any(edges):
        encoded, runs = _encode_with_runs(texts, edges, encoder, fast)
    else:
        encoded = encoder.encode(texts, fast)
        runs = np.zeros((0, 2), np.int64)
    (ids, lengths), added = _with_ends(encoded, is_plain, encoder)

    offsets = offsets_of(lengths)
    owner = np.repeat(np.arange(len(texts)), [len(found) // 2 for found in edges])
    firsts = offsets[owner] + added[owner] + runs[:, 0]
    stops = np.where(is_plain[owner], offsets[owner + 1], offsets[owner] + runs[:, 1])
    whole = np.flatnonzero([sequence.scored is None for sequence in sequences])
    firsts = np.r_[firsts, offsets[whole]]
    stops = np.r_[stops, offsets[whole + 1]]
    scored = ranges(firsts, np.maximum(0, stops - firsts))
    labels = np.full(len(ids), IGNORED, np.int32)
    labels[scored] = ids[scored]
    return Tokens(ids, labels, lengths)


def _encode_with_runs(
    texts: list[str], edges: list[list[int]], encoder: Encoder, fast: bool
) -> tuple[Encoded, np.ndarray]:
    """The ids, and for each range the first token that reaches into it and the one after the last.

    `edges` has the characters at which each text's ranges start and stop.
    """
    if (token_bytes := encoder.token_bytes) is None:
        found = list(zip(encoder.offsets(texts), edges, strict=True))
        ids = np.fromiter(chain.from_iterable(ids for (ids, _), _ in found), np.int32)
        counts = np.array([len(ids) for (ids, _), _ in found], np.int64)
        return Encoded(ids, counts), np.concatenate([_runs(o, at) for (_, o), at in found])

    # The running sum of the tokens' bytes says where each token lies, for all texts at once.
    encoded = encoder.encode(texts, fast)
    places = offsets_of(token_bytes[encoded.ids])
    first_token = offsets_of(encoded.counts)
    in_bytes = [_in_bytes(text, at) for text, at in zip(texts, edges, strict=True)]
    sizes = np.array([found.pop() for found in in_bytes], np.int64)
    counts = np.array([len(found) // 2 for found in edges], np.int64)
    base = np.repeat(first_token[:-1], counts)
    wanted = (
        np.fromiter(chain.from_iterable(in_bytes), np.int64).reshape(-1, 2) + places[base, None]
    )
    firsts = places.searchsorted(wanted[:, 0], "right") - 1
    runs = np.c_[firsts, places.searchsorted(wanted[:, 1])] - base[:, None]

    # Where the bytes do not add up, some were dropped or changed, as by a token that strips spaces.
    is_off = (np.diff(places[first_token]) != sizes) | list(map(encoder.is_rewritten, texts))
    others = np.flatnonzero(is_off & (counts > 0)).tolist()
    first_run = offsets_of(counts)
    for number, (_, offsets) in zip(
        others, encoder.offsets([texts[n] for n in others]), strict=True
    ):
        runs[first_run[number] : first_run[number + 1]] = _runs(offsets, edges[number])
    return encoded, runs


def _runs(offsets: np.ndarray, edges: list[int]) -> np.ndarray:
    firsts = offsets[:, 1].searchsorted(edges[::2], "right")
    return np.c_[firsts, offsets[:, 0].searchsorted(edges[1::2])]


def _in_bytes(text: str, edges: list[int]) -> list[int]:
    """The `edges`, and then the text's end, counted in bytes of UTF-8 and not in characters."""
    edges = [*edges, len(text)]
    if text.isascii():
        return edges
    if edges != sorted(edges):
        return [len(text[:edge].encode()) for edge in edges]
    return list(accumulate(len(text[start:stop].encode()) for start, stop in pairwise([0, *edges])))


def _trimmed(texts: Sequence[str], encoder: Encoder) -> Sequence[str]:
    """The texts without the space after a last end token, which would earn them a second one."""
    if encoder.splits or not (end := encoder.model.end_text):
        return texts
    return [
        t.rstrip() if t[-1:].isspace() and t[-256:].rstrip().endswith(end) else t for t in texts
    ]


def _with_ends(
    encoded: Encoded, is_plain: np.ndarray, encoder: Encoder
) -> tuple[Encoded, np.ndarray]:
    """Add the start and end tokens that plain texts lack. Also returns how many starts each got."""
    (ids, counts), starts, ends = encoded, encoder.model.starts, encoder.model.ends
    offsets = offsets_of(counts)
    before = len(starts) * (is_plain & ~_has(encoded, offsets[:-1], starts))
    after = len(ends) * (is_plain & ~_has(encoded, offsets[1:] - len(ends), ends))
    if not (before.any() or after.any()):
        return encoded, before
    lengths = counts + before + after
    offsets = offsets_of(lengths)
    made = np.empty(offsets[-1], np.int32)
    is_own = np.ones(offsets[-1], bool)
    for added, at, more in ((starts, offsets[:-1], before), (ends, offsets[1:] - after, after)):
        places = ranges(at, more)
        made[places], is_own[places] = np.tile(added, np.count_nonzero(more)), False
    made[is_own] = ids
    return Encoded(made, lengths), before


def _has(encoded: Encoded, at: np.ndarray, wanted: list[int]) -> np.ndarray:
    """For each text, whether it holds the `wanted` ids from its place in `at` on."""
    found = encoded.counts >= len(wanted)
    for step, token in enumerate(wanted):
        found[found] = encoded.ids[at[found] + step] == token
    return found
