"""Which split reads which epoch. Each split moves on by itself, so several epochs can be live."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from .epoch import Epoch
from .errors import SUPERSEDED, SplitError, StateError
from .source import Source
from .state import State


@dataclass
class Seat:
    """One split. This lives in the coordinator, so that every copy of the iterator agrees on it."""

    next_epoch: int = 0
    resume: State | None = None  # A loaded state whose epoch is not finished or passed.
    epoch: Epoch | None = None  # The one it is reading.
    ticket: int = 0  # 0 until its first claim.
    closed: str | None = None  # Why it may read no more.

    @property
    def next_resume(self) -> State | None:
        return self.resume if self.resume and self.resume.epoch == self.next_epoch else None


class Schedule:
    def __init__(self, source: Source, before_pull: Callable[[], None]) -> None:
        self.seats = [Seat() for _ in range(source.options.n)]
        self.epochs: list[Epoch] = []  # Those that have members left.
        self.backlog = [0] * source.options.n  # Bytes queued for each split.
        self._source, self._before_pull = source, before_pull
        self._tickets = itertools.count(1)
        self._begun: set[int] = set()  # Numbers of the epochs that some split has claimed.
        self._state: State | None = None
        self._loaded: set[int] = set()  # Splits that have loaded `_state`.
        self._prefetch: asyncio.Task[None] | None = None

    def seat(self, split: int) -> Seat:
        if reason := self.seats[split].closed:
            raise SplitError(reason)
        return self.seats[split]

    def epoch_of(self, split: int, ticket: int) -> Epoch:
        seat = self.seat(split)
        if seat.epoch is None or seat.ticket != ticket:
            raise SplitError(SUPERSEDED)
        return seat.epoch

    def claim(self, split: int, opening: int) -> Epoch:
        """Give up whatever `split` was reading or has skipped, and seat it in its next epoch."""
        seat = self.seat(split)
        self._check_loads(split)
        number, resume = seat.next_epoch, seat.next_resume
        if not (found := self._awaiting(split, number, resume)):
            self._check_can_begin(split, number)
        for epoch in list(self.epochs):
            if epoch is not found and (epoch is seat.epoch or epoch.number <= number):
                self.leave(split, epoch)
        epoch = found or self._begin(number, resume, opening)
        if self._source.options.prefetch_next_epoch and not epoch.claims:
            self._prefetch = asyncio.create_task(self._prefetch_after(epoch, opening))
        epoch.join(split)
        self._begun.add(number)
        seat.epoch, seat.ticket, seat.next_epoch = epoch, next(self._tickets), number + 1
        if seat.resume and seat.resume.epoch < number:
            seat.resume = None
        return epoch

    def finish(self, split: int, epoch: Epoch) -> None:
        epoch.only_reader = None
        if epoch.resume:
            self.seats[split].resume = None
        self.leave(split, epoch)

    def leave(self, split: int, epoch: Epoch) -> None:
        if self.seats[split].epoch is epoch:
            self.seats[split].epoch = None
        if split in epoch.members:
            epoch.leave(split)
            if not epoch.members:
                self.epochs.remove(epoch)

    def close(self, split: int, reason: str) -> None:
        self.seats[split].closed = self.seats[split].closed or reason
        for epoch in list(self.epochs):
            self.leave(split, epoch)

    def set_epoch(self, split: int, number: int) -> None:
        seat = self.seat(split)
        for epoch in list(self.epochs):
            if epoch.number == number and epoch.only_reader == split:
                # No peer has a row of the epoch that this split looked at: it can start afresh.
                for member in list(epoch.members):
                    self.leave(member, epoch)
                self._begun.discard(number)
        if not self._awaiting(split, number, None):
            self._check_can_begin(split, number)
        seat.next_epoch = number

    def load(self, split: int, state: State) -> None:
        """Every split must load the same state. One that loads again starts a new such round."""
        seat = self.seat(split)
        if self._state is None or (split in self._loaded and seat.next_resume != state):
            self._state, self._loaded = state, set()
            for epoch in list(self.epochs):
                for member in epoch.members - epoch.readers:
                    self.leave(member, epoch)
        elif state != self._state:
            raise StateError(
                f"ranks loaded different states: split {min(self._loaded)} loaded {self._state}, "
                f"and split {split} loaded {state}; give every rank a copy of rank 0's state"
            )
        if seat.epoch:
            self.leave(split, seat.epoch)
        self._loaded.add(split)
        seat.next_epoch, seat.resume = state.epoch, state

    def _check_loads(self, split: int) -> None:
        if self._state is None:
            return
        missing = [] if split in self._loaded else [split]
        if not self.seats[split].ticket and len(self._loaded) < len(self.seats):
            begun = (peer for peer, seat in enumerate(self.seats) if seat.ticket)
            missing += (peer for peer in begun if peer not in self._loaded)
        if missing:
            raise StateError(
                f"ranks loaded different states: split {min(self._loaded)} loaded {self._state}, "
                f"and split {missing[0]} began to read without it; call load_state_dict() on "
                "every rank before it iterates"
            )

    def _awaiting(self, split: int, number: int, resume: State | None) -> Epoch | None:
        for epoch in self.epochs:
            awaited = split in epoch.members and split not in epoch.readers
            if awaited and (epoch.number, epoch.resume) == (number, resume):
                return epoch
        return None

    def _check_can_begin(self, split: int, number: int) -> None:
        if number in self._begun and not self._source.options.deterministic:
            raise SplitError(
                f"epoch {number} is already released for split {split}, and a second run could "
                "deal it other rows; name a later epoch on every rank, or pass deterministic=True"
            )

    def _begin(self, number: int, resume: State | None, opening: int) -> Epoch:
        # When one split goes back to an epoch, its peers are about to do the same.
        back = resume or (self._begun and number <= max(self._begun))
        splits = [
            split
            for split, seat in enumerate(self.seats)
            if not seat.closed and (back or seat.next_epoch <= number)
        ]
        epoch = Epoch(
            self._source, number, resume, splits, self.backlog, opening, self._before_pull
        )
        self.epochs.append(epoch)
        return epoch

    async def _prefetch_after(self, epoch: Epoch, opening: int) -> None:
        number = epoch.number + 1
        if (
            await epoch.pipeline_has_run()
            and number not in self._begun
            and all(other.number != number for other in self.epochs)
            and any(not seat.closed and seat.next_epoch <= number for seat in self.seats)
        ):
            self._begin(number, None, opening)
