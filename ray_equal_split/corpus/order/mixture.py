"""Computes which part of each source a chunk holds. It is pure, and part of the stored format.

An `Era` is a mixture, together with each source's position when that mixture began. Every later
position follows from it by exact arithmetic, so any chunk can be found without computing those
before it. A change of the weights starts a new era.
"""

import functools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from fractions import Fraction
from itertools import accumulate, pairwise
from operator import mul
from typing import Any, NamedTuple

from ..._common.runs import ceil_div
from ..options import WeightSchedule
from .line import Remnant

Positions = dict[str, int]
Remnants = dict[str, list[Remnant]]  # Those of a source lie end to end.
Snap = Callable[[str, int], int]  # Moves a position of a source to an edge between its pieces.

_SHARE_BITS = 96  # A share has 12 decimals, so as a float it has no bit below this one.


class PassSize(NamedTuple):
    """The size of one pass over a source, in three measures."""

    length: int  # On its line.
    nbytes: int
    tokens: int  # After every stage of the corpus. Only weights need it.


class _Phase(NamedTuple):
    """A stretch of training in which the sources' shares are constant.

    Shares and drawn tokens are times `2**_SHARE_BITS`, which makes them whole numbers.
    """

    start: int  # In tokens since the start of training.
    shares: list[int]
    drawn: list[int]  # The tokens that the era has drawn from each source before it.


@dataclass(frozen=True)
class Era:
    """A mixture, from the chunk at which it came into force."""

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
    max_passes: dict[str, float] = field(default_factory=dict)  # Of the sources that have a limit.
    remnants: Remnants = field(default_factory=dict)
    # Where a chunk ends early, so that it holds remnants alone: at this token under weights, or
    # else at these positions. See `_with_remnants_apart`.
    early_token: int = 0
    early_ends: Positions = field(default_factory=dict)

    @classmethod
    def first(
        cls,
        sizes: dict[str, PassSize],
        weights: WeightSchedule | None,
        tokens: int | None,
        chunk_bytes: int,
        max_passes: Mapping[str, float] | None = None,
    ) -> "Era":
        ends = {name: size.length for name, size in sizes.items()}
        era = cls(sizes, weights, tokens, chunk_bytes, 0, 0, dict.fromkeys(sizes, 0), 0, 0, ends)
        return replace(era, left=era.epoch_tokens, max_passes=dict(max_passes or {}))

    @property
    def epoch_tokens(self) -> int:
        return self.tokens or sum(size.tokens for size in self.sizes.values())

    @property
    def last_token(self) -> int | None:
        """The tokens after which every source is used up, if that ever happens."""
        return None if not self.weights or any(self._phases[-1].shares) else self._phases[-1].start

    @property
    def ends_after(self) -> int | None:
        """`last_token`, without the rounding up that each of its phases has added."""
        if self.last_token is None:
            return None
        moved = zip(self._moved(self.last_token), self.sizes.values(), strict=True)
        return self.trained + round(
            sum(Fraction(n * size.tokens, size.length) for n, size in moved)
        )

    @property
    def counts_bytes(self) -> bool:
        return all(size.tokens == size.nbytes for size in self.sizes.values())

    def is_used_up(self, name: str) -> bool:
        """Whether `max_passes` lets a source give nothing in this era."""
        return self._room.get(list(self.sizes).index(name)) == 0

    def passes_in(self, epoch: int) -> dict[str, float]:
        """How many passes an epoch makes over each source."""
        bounds = self._first_chunk(epoch), self.end(epoch)
        before, after = (self.positions(epoch, chunk, lambda _, at: at) for chunk in bounds)
        return {n: (after[n] - before[n]) / size.length for n, size in self.sizes.items()}

    def end(self, epoch: int) -> int:
        """The number of the chunk after the epoch's last."""
        return self._first_chunk(epoch) + self._segments(epoch)[1][-1]

    def positions(self, epoch: int, chunk: int, snap: Snap) -> Positions:
        """Where each source stands before a chunk."""
        done = chunk - self._first_chunk(epoch)
        if self.weights:
            return self._after_tokens(self._token(epoch, done))
        begins, ends = self._pass_bounds(epoch)
        count = self.end(epoch) - self._first_chunk(epoch)
        if self.early_ends and epoch == self.epoch and done:
            begins, done, count = self.early_ends, done - 1, count - 1
        count = max(1, count)
        found = {name: at + (ends[name] - at) * done // count for name, at in begins.items()}
        if len(found) == 1 and done:  # With no shares to hold, no piece need be read twice.
            found = {name: max(begins[name], snap(name, at)) for name, at in found.items()}
        return found

    def remixed(
        self,
        new: "Era",
        epoch: int,
        chunk: int,
        snap: Snap,
        restarted: Mapping[str, int] | None = None,
        remnants: Remnants | None = None,
        discarded: int = 0,
    ) -> "Era":
        """The mixture of `new` from this chunk on, with each source going on from where it is.

        The `restarted` sources have other lines in `new`, and so begin a new pass. It has the
        lengths of their old lines, by which their passes so far are counted. A source that has
        an entry in `remnants` goes back to the start of those, in place of any that it had.
        `discarded` is how many tokens before this chunk will never be trained on.
        """
        sizes, restarted = new.sizes, restarted or {}
        reached = self.positions(epoch, chunk, snap)
        remnants = remnants or {}
        rewound = {name: own[0].start for name, own in remnants.items()}
        now = {name: rewound.get(name, at) for name, at in reached.items()}
        if self.weights:
            trained = self._token(epoch, chunk - self._first_chunk(epoch))
            back = ((reached[n] - now[n]) * s.tokens // s.length for n, s in self.sizes.items())
            trained = max(0, trained - sum(back) - discarded)
            share_left = Fraction(self._planned_end(epoch) - trained, self.epoch_tokens)
            epoch_tokens = self.epoch_tokens
        else:
            known = self.sizes | sizes
            moved = {
                name: Fraction(at - self.starts[name], self.sizes[name].length)
                for name, at in now.items()
            }
            trained = self.trained + int(sum(moved[name] * known[name].tokens for name in now))
            rest = self._bytes_between(now, self._pass_bounds(epoch)[1])
            share_left = rest / sum(size.nbytes for size in self.sizes.values())
            epoch_tokens = sum(known[name].tokens for name in self.sizes)
        starts = dict.fromkeys(sizes, 0) | self.starts | rewound | now
        for name, old_length in restarted.items():
            starts[name] = ceil_div(starts[name], old_length) * sizes[name].length
        ends = {
            name: (starts[name] // size.length + 1) * size.length for name, size in sizes.items()
        }
        if chunk and not self.weights:  # A source that has ended its pass is done for this epoch.
            going_on = set(ends) - set(restarted)
            ends |= {n: end for n, end in self._pass_bounds(epoch)[1].items() if n in going_on}
        era = replace(new, epoch=epoch, chunk=chunk, starts=starts, trained=trained, ends=ends)
        kept = {n: own for n, own in (self.remnants | remnants).items() if n not in restarted}
        era = replace(era, remnants=kept).without_remnants_before(starts)
        done = (1 - share_left) * bool(chunk)
        # A budget that the user has named is for the whole epoch, with what has been trained on.
        done *= epoch_tokens if self.tokens or new.tokens else era.epoch_tokens
        era = replace(era, left=max(0, round(era.epoch_tokens - done)))
        has_new_lines = bool(restarted) or not set(sizes) <= set(self.sizes)
        return era._with_remnants_apart() if era.weights or not has_new_lines else era

    def _with_remnants_apart(self) -> "Era":
        """This era, with a chunk that ends where its remnants do.

        To take a remnant's rows, a task reads all of the stretch that they come from. If they were
        mixed with new rows, each further remix would leave a few of them, and add another stretch
        to read. Kept apart, they are used up before any new row is begun.
        """
        stops = {name: own[-1].stop for name, own in self.remnants.items() if name in self.sizes}
        if not stops:
            return self
        if not self.weights:
            ends = {n: min(stops.get(n, self.starts[n]), self.ends[n]) for n in self.sizes}
            return replace(self, early_ends=ends)
        begin, end = self._token_bounds(self.epoch)

        def lasts(name: str) -> int:
            """For how many tokens of the mixture."""
            tokens = range(begin, end + 1)
            return bisect_right(tokens, stops[name], key=lambda n: self._after_tokens(n)[name]) - 1

        lengths = sorted(map(lasts, stops))
        # A source with only a row or two left must not cut the chunk down to nothing.
        shortest = next(n for n in lengths if 2 * n >= lengths[(len(lengths) - 1) // 2])
        return replace(self, early_token=begin + shortest)

    def without_remnants_before(self, positions: Positions) -> "Era":
        ahead = {
            name: [remnant for remnant in own if remnant.stop > positions.get(name, 0)]
            for name, own in self.remnants.items()
        }
        return replace(self, remnants={name: own for name, own in ahead.items() if own})

    def to_json(self) -> dict[str, Any]:
        sizes = {name: list(size) for name, size in self.sizes.items()}
        weights = [[start, dict(shares)] for start, shares in self.weights or ()]
        saved = asdict(replace(self, weights=None)) | {"sizes": sizes, "weights": weights or None}
        saved["remnants"] = {name: list(map(list, own)) for name, own in self.remnants.items()}
        optional = "max_passes", "remnants", "early_token", "early_ends"
        return {key: value for key, value in saved.items() if value or key not in optional}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Era":
        sizes = {name: PassSize(*size) for name, size in sorted(saved["sizes"].items())}
        weights = saved["weights"] and [(start, shares) for start, shares in saved["weights"]]
        found = saved.get("remnants", {})
        remnants = {name: [Remnant(*each) for each in own] for name, own in found.items()}
        return replace(cls(**saved), sizes=sizes, weights=weights, remnants=remnants)

    def _first_chunk(self, epoch: int) -> int:
        return self.chunk if epoch == self.epoch else 0

    def _segments(self, epoch: int) -> tuple[list[int], list[int]]:
        """The edges of the epoch's stretches of constant weights, in tokens and in chunks."""
        if epoch not in self._known_segments:
            self._known_segments[epoch] = self._find_segments(epoch)
        return self._known_segments[epoch]

    @functools.cached_property
    def _known_segments(self) -> dict[int, tuple[list[int], list[int]]]:
        return {}

    def _find_segments(self, epoch: int) -> tuple[list[int], list[int]]:
        if not self.weights:
            begins, ends = self._pass_bounds(epoch)
            early = self.early_ends if epoch == self.epoch else {}
            nbytes = self._bytes_between(early or begins, ends)
            return [0, 0], [0, bool(early) + math.ceil(nbytes / self.chunk_bytes)]
        begin, end = self._token_bounds(epoch)
        starts = sorted({*self.phase_starts, self.early_token})
        edges = [begin, *starts[bisect_right(starts, begin) : bisect_left(starts, end)], end]
        # Whole numbers over one denominator give what fractions would, many times faster.
        common = math.lcm(*(size.length for size in self.sizes.values()))
        rates = [size.nbytes * (common // size.length) for size in self.sizes.values()]
        nbytes_before = [sum(map(mul, self._moved(edge), rates)) for edge in edges]
        counts = (
            max(high > low, ceil_div(after - before, common * self.chunk_bytes))
            for (low, before), (high, after) in pairwise(zip(edges, nbytes_before, strict=True))
        )
        return edges, list(accumulate(counts, initial=0))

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

    def _planned_end(self, epoch: int) -> int:
        return self.trained + self.left + (epoch - self.epoch) * self.epoch_tokens

    def _token_bounds(self, epoch: int) -> tuple[int, int]:
        end = self._planned_end(epoch)
        begin = self.trained if epoch == self.epoch else end - self.epoch_tokens
        last = end if self.last_token is None else self.last_token
        return min(begin, last), min(end, last)

    def _token(self, epoch: int, chunks: int) -> int:
        tokens, firsts = self._segments(epoch)
        if (at := bisect_right(firsts, chunks) - 1) == len(firsts) - 1:
            return tokens[-1]
        share = Fraction(chunks - firsts[at], firsts[at + 1] - firsts[at])
        return tokens[at] + int((tokens[at + 1] - tokens[at]) * share)

    def _after_tokens(self, token: int) -> Positions:
        moved = zip(self.sizes, self._moved(token), strict=True)
        return {name: self.starts[name] + length for name, length in moved}

    def _moved(self, token: int) -> list[int]:
        """How far along its line each source has come in this era, after so many tokens."""
        phase = self._phases[max(0, bisect_right(self.phase_starts, token) - 1)]
        more = max(0, token - phase.start)
        sources = zip(phase.drawn, phase.shares, self.sizes.values(), strict=True)
        moved = [
            ((before + share * more) * size.length >> _SHARE_BITS) // max(1, size.tokens)
            for before, share, size in sources
        ]
        for source, room in self._room.items():
            moved[source] = min(moved[source], room)
        return moved

    @functools.cached_property
    def _room(self) -> dict[int, int]:
        """How far each source with `max_passes` may move in this era, by its place in `sizes`."""
        room = {}
        for source, (name, size) in enumerate(self.sizes.items()):
            if name in self.max_passes:
                limit = math.floor(Fraction(str(self.max_passes[name])) * size.length)
                room[source] = max(0, limit - self.starts[name])
        return room

    @functools.cached_property
    def phase_starts(self) -> list[int]:
        return [phase.start for phase in self._phases]

    @functools.cached_property
    def _phases(self) -> list[_Phase]:
        """The phases of the schedule, each cut again wherever a source is used up.

        If a phase has no source left, the next one begins early. If none has, a phase without
        shares ends the list.
        """
        assert self.weights
        sizes, scale = list(self.sizes.values()), 2.0**_SHARE_BITS
        most_drawn = {
            source: ceil_div(
                room * max(1, sizes[source].tokens) << _SHARE_BITS, sizes[source].length
            )
            for source, room in self._room.items()
        }
        stops = [start for start, _ in self.weights[1:]]
        phases, at, drawn = [], self.trained, [0] * len(sizes)
        for (_, given), stop in zip(self.weights, [*stops, None], strict=True):
            shares = [int(given[name] * scale) for name in self.sizes]
            while stop is None or at < stop:
                left = {source: most - drawn[source] for source, most in most_drawn.items()}
                shares = _without(shares, [source for source in left if left[source] <= 0])
                if not any(shares):
                    break
                phases.append(_Phase(at, shares, drawn))
                ends = [at + ceil_div(left[n], shares[n]) for n in left if shares[n]]
                ends += [] if stop is None else [stop]
                if not ends:
                    return phases
                end = min(ends)
                drawn = [n + share * (end - at) for n, share in zip(drawn, shares, strict=True)]
                at = end
        return [*phases, _Phase(at, [0] * len(sizes), drawn)]


def _without(shares: list[int], sources: list[int]) -> list[int]:
    """The shares, with those of some sources given to the others in proportion."""
    kept = [0 if source in sources else share for source, share in enumerate(shares)]
    if kept == shares or not (total := sum(kept)):
        return kept
    return [(share << _SHARE_BITS) // total for share in kept]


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
