"""Which stretch of each source's line a chunk holds. Pure, exact, and part of the stored format.

An `Era` is a mixture, and where each source stood when it came into force. Every position follows
from that by arithmetic, so any chunk can be found at once. A remix starts a new era.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple

WeightSchedule = list[tuple[int, dict[str, float]]]
Positions = dict[str, int]
Snap = Callable[[str, int], int]  # Moves a position of a source to an edge between its pieces.


class PassSize(NamedTuple):
    """One pass over a source."""

    length: int  # On its line.
    nbytes: int
    tokens: int  # After every step of the corpus. Only weights need it.


@dataclass(frozen=True)
class Era:
    sizes: dict[str, PassSize]  # Of the sources that it draws on.
    weights: WeightSchedule | None
    tokens: int | None  # In an epoch, if the user has said.
    chunk_bytes: int
    epoch: int
    chunk: int
    starts: Positions  # Also of sources that an earlier era drew on.
    trained: int  # Tokens before it.
    # What is left of its first epoch: tokens under weights, or else up to these positions.
    left: int
    ends: Positions

    @classmethod
    def first(
        cls,
        sizes: dict[str, PassSize],
        weights: WeightSchedule | None,
        tokens: int | None,
        chunk_bytes: int,
    ) -> "Era":
        ends = {name: size.length for name, size in sizes.items()}
        era = cls(sizes, weights, tokens, chunk_bytes, 0, 0, dict.fromkeys(sizes, 0), 0, 0, ends)
        return replace(era, left=era.epoch_tokens)

    @property
    def epoch_tokens(self) -> int:
        return self.tokens or sum(size.tokens for size in self.sizes.values())

    def end(self, epoch: int) -> int:
        """The number of the chunk after the epoch's last."""
        return self._first_chunk(epoch) + sum(count for _, _, count in self._segments(epoch))

    def positions(self, epoch: int, chunk: int, snap: Snap) -> Positions:
        """Where each source stands before a chunk."""
        done = chunk - self._first_chunk(epoch)
        if self.weights:
            return self._after_tokens(self._token(epoch, done))
        begins, ends = self._pass_bounds(epoch)
        count = max(1, self.end(epoch) - self._first_chunk(epoch))
        found = {name: at + (ends[name] - at) * done // count for name, at in begins.items()}
        if len(found) == 1 and done:  # With no shares to hold, no piece need be read twice.
            found = {name: max(begins[name], snap(name, at)) for name, at in found.items()}
        return found

    def remixed(self, new: "Era", epoch: int, chunk: int, snap: Snap) -> "Era":
        """The mixture of `new` from this chunk on, with each source going on from where it is."""
        sizes = new.sizes
        if self.weights:  # Estimates stay as they were.
            sizes = {name: self.sizes.get(name, size) for name, size in sizes.items()}
        now = self.positions(epoch, chunk, snap)
        if self.weights:
            trained = self._token(epoch, chunk - self._first_chunk(epoch))
            share_left = Fraction(self._token_bounds(epoch)[1] - trained, self.epoch_tokens)
        else:
            known = self.sizes | sizes
            moved = {
                name: Fraction(at - self.starts[name], known[name].length)
                for name, at in now.items()
            }
            trained = self.trained + int(sum(moved[name] * known[name].tokens for name in now))
            rest = self._bytes_between(now, self._pass_bounds(epoch)[1])
            share_left = rest / sum(size.nbytes for size in self.sizes.values())
        starts = dict.fromkeys(sizes, 0) | self.starts | now
        ends = {
            name: (starts[name] // size.length + 1) * size.length for name, size in sizes.items()
        }
        if chunk and not self.weights:  # A source that has ended its pass is done for this epoch.
            ends |= {name: end for name, end in self._pass_bounds(epoch)[1].items() if name in ends}
        era = replace(
            new, sizes=sizes, epoch=epoch, chunk=chunk, starts=starts, trained=trained, ends=ends
        )
        return replace(era, left=round((share_left if chunk else 1) * era.epoch_tokens))

    def to_json(self) -> dict[str, Any]:
        sizes = {name: list(size) for name, size in self.sizes.items()}
        weights = [[start, dict(shares)] for start, shares in self.weights or ()]
        return asdict(self) | {"sizes": sizes, "weights": weights or None}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Era":
        sizes = {name: PassSize(*size) for name, size in sorted(saved["sizes"].items())}
        weights = saved["weights"] and [(start, shares) for start, shares in saved["weights"]]
        return replace(cls(**saved), sizes=sizes, weights=weights)

    def _first_chunk(self, epoch: int) -> int:
        return self.chunk if epoch == self.epoch else 0

    def _segments(self, epoch: int) -> Iterator[tuple[int, int, int]]:
        """The epoch's stretches of constant weights: first token, end token and chunks of each."""
        if not self.weights:
            yield 0, 0, math.ceil(self._bytes_between(*self._pass_bounds(epoch)) / self.chunk_bytes)
            return
        begin, end = self._token_bounds(epoch)
        changes = [start for start, _ in self.weights if begin < start < end]
        for low, high in pairwise([begin, *changes, end]):
            nbytes = self._bytes_between(self._after_tokens(low), self._after_tokens(high))
            yield low, high, max(high > low, math.ceil(nbytes / self.chunk_bytes))

    def _bytes_between(self, begins: Positions, ends: Positions) -> Fraction:
        sizes = self.sizes.items()
        parts = (Fraction((ends[n] - begins[n]) * size.nbytes, size.length) for n, size in sizes)
        return sum(parts, Fraction())

    # Without weights, an epoch is one pass over each source.

    def _pass_bounds(self, epoch: int) -> tuple[Positions, Positions]:
        def after(passes: int) -> Positions:
            return {n: self.ends[n] + passes * size.length for n, size in self.sizes.items()}

        later = epoch - self.epoch
        return after(later - 1) if later else {n: self.starts[n] for n in self.sizes}, after(later)

    # Under weights, an epoch is a number of tokens, counted from the start of training.

    def _token_bounds(self, epoch: int) -> tuple[int, int]:
        end = self.trained + self.left + (epoch - self.epoch) * self.epoch_tokens
        return self.trained if epoch == self.epoch else end - self.epoch_tokens, end

    def _token(self, epoch: int, chunks: int) -> int:
        for low, high, count in self._segments(epoch):
            if chunks < count:
                return low + (high - low) * chunks // count
            chunks -= count
        return self._token_bounds(epoch)[1]

    def _after_tokens(self, token: int) -> Positions:
        assert self.weights
        drawn = dict.fromkeys(self.sizes, Fraction())
        stops = [*(start for start, _ in self.weights[1:]), token]
        for (start, shares), stop in zip(self.weights, stops, strict=True):
            if (tokens := min(stop, token) - max(start, self.trained)) > 0:
                drawn = {
                    name: total + Fraction(shares[name]) * tokens for name, total in drawn.items()
                }
        return {
            name: self.starts[name] + int(drawn[name] * size.length / max(1, size.tokens))
            for name, size in self.sizes.items()
        }


def in_force(eras: list[Era], epoch: int, chunk: int) -> list[Era]:
    """The era of this chunk and those after it. Empty if the chunk lies before them all."""
    begun = [i for i, era in enumerate(eras) if (era.epoch, era.chunk) <= (epoch, chunk)]
    return eras[begun[-1] :] if begun else []


def chunk_bounds(
    eras: list[Era], epoch: int, first: int, snap: Snap
) -> Iterator[tuple[int, Positions, Positions]]:
    """Each chunk's number and positions before and after, for `eras` in force from `first` on."""
    eras = [era for era in eras if era.epoch <= epoch]
    stops = [*(era.chunk for era in eras[1:]), eras[-1].end(epoch)]
    for era, stop in zip(eras, stops, strict=True):
        edges = (era.positions(epoch, chunk, snap) for chunk in range(first, stop + 1))
        for chunk, (before, after) in enumerate(pairwise(edges), first):
            yield chunk, before, after
        first = max(first, stop)
