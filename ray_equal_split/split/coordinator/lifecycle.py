"""Which split reads which epoch, as a state machine with no Ray, no asyncio and no clock.

Each split is in one `Mode`, and `TRANSITIONS` says where each `Event` takes it. An event that is
missing from the table is an error. Splits move on by themselves, so several epochs can be live.

An `EpochRun` is one execution of the pipeline for an epoch, and holds rows for its `members`. In
this folder, "run" always means that, and never a training job. A split stops being a member when it
finishes the epoch, leaves it, claims the same or a later epoch elsewhere, or is closed. The actor
learns of that from `take_released`, and stops a run that has no member left.

A loop that is left after one batch is a *look*: the user has only peeked. It is undone, so the next
loop begins with the same batch.
"""

import itertools
from dataclasses import dataclass, field
from enum import Enum

from ..errors import SUPERSEDED, SplitError, StateError
from ..messages import Changes, Loop
from ..resume.state import State


class Mode(Enum):
    """What a split is doing, or did last."""

    NEW = "new"  # It has neither read nor loaded anything.
    LOADED = "loaded"  # It has loaded a state, and not read since.
    READING = "reading"
    FINISHED = "finished"  # Its last loop had all its rows.
    LEFT = "left"  # Its last loop gave up some.
    CLOSED = "closed"
    CUT_OFF = "cut off"


class Event(Enum):
    """What can happen to a split."""

    CLAIM = "claim"
    FINISH = "finish"
    LEAVE = "leave"
    SET_EPOCH = "set_epoch"
    LOAD = "load"
    CLOSE = "close"
    CUT_OFF = "cut off"


def _while_open(mode: Mode) -> dict[Event, Mode]:
    return {
        Event.CLAIM: Mode.READING,
        Event.SET_EPOCH: mode,
        Event.LOAD: Mode.LOADED,
        Event.CLOSE: Mode.CLOSED,
        Event.CUT_OFF: Mode.CUT_OFF,
    }


TRANSITIONS: dict[Mode, dict[Event, Mode]] = {
    Mode.NEW: _while_open(Mode.NEW),
    Mode.LOADED: _while_open(Mode.LOADED),
    Mode.READING: {
        **_while_open(Mode.READING),
        Event.FINISH: Mode.FINISHED,
        Event.LEAVE: Mode.LEFT,
    },
    Mode.FINISHED: _while_open(Mode.FINISHED),
    Mode.LEFT: _while_open(Mode.LEFT),
    Mode.CLOSED: {Event.CLOSE: Mode.CLOSED},
    Mode.CUT_OFF: {Event.CLOSE: Mode.CUT_OFF},
}


@dataclass(eq=False)
class EpochRun:
    """One pass of the pipeline over an epoch, from its start or from the state `resume`."""

    epoch: int
    resume: State | None
    members: set[int]  # The splits for which it holds rows.
    readers: set[int] = field(default_factory=set)  # Members that have begun.
    claims: int = 0  # How many splits have ever begun it, other than for a look.
    only_reader: int | None = None  # The one split that has begun it, until that one finishes.
    changes: Changes = field(default_factory=dict)
    origin: int = 0  # The number of the `Origin` that says what its epoch holds.


@dataclass
class SplitStatus:
    """Where one split stands. The coordinator keeps it, so that all copies of an iterator agree."""

    mode: Mode = Mode.NEW
    next_epoch: int = 0
    resume: State | None = None  # A loaded state whose epoch it has not finished or passed.
    loop: Loop | None = None  # Its latest.
    run: EpochRun | None = None  # While it is reading.
    has_named: bool = False  # It has called `set_epoch` since its latest loop began.
    end: str = ""  # Why it may read no more.
    origin: int = 0  # The number of the one that it follows. A load or a phase gives it another.

    @property
    def next_resume(self) -> State | None:
        return self.resume if self.resume and self.resume.epoch == self.next_epoch else None


class Lifecycle:
    """The modes of all splits of a job, and the runs that they read or may yet read.

    `repeatable` says that a second run of an epoch deals the same rows as the first.
    """

    def __init__(self, n: int, repeatable: bool, origin: int = 0) -> None:
        self.splits = [SplitStatus(origin=origin) for _ in range(n)]
        self.runs: list[EpochRun] = []  # Those with members, oldest first.
        self._repeatable = repeatable
        self._ids = itertools.count(1)
        self._released: list[tuple[EpochRun, int]] = []
        self._begun: set[int] = set()  # Epochs of which some split may have used rows.
        self._looks: dict[int, int] = {}  # For epochs whose run is over: its `only_reader`.
        self._state: State | None = None  # The one that every split must load.
        self._loaded: set[int] = set()

    # Events. One that raises has changed nothing.

    def claim(
        self, split: int, changes: Changes | None = None, left_at: State | None = None
    ) -> EpochRun:
        """Begin the split's next epoch, and give up whatever it was reading or has skipped.

        With `left_at`, the split goes on with the epoch that it has left there. Unlike a loaded
        state, that binds no peer, so a replica that lags behind is not disturbed.
        """
        status = self._accept(split, Event.CLAIM)
        self._check_loads(split)
        resume = left_at or status.next_resume
        epoch = resume.epoch if resume else status.next_epoch
        changes = changes or {}
        if not (run := self._awaiting(split, epoch, resume)):
            self._check_can_begin(split, epoch)
        elif run.changes != changes:
            if run.claims:
                raise SplitError(
                    f"split {split} reads epoch {epoch} in another way than its peers: some are "
                    "training on it, and others evaluating or predicting. Make the same call on "
                    "every rank"
                )
            self._drop(run)
            run = None
        for other in list(self.runs):
            is_passed = other.origin == status.origin and other.epoch <= epoch
            if other is not run and (other is status.run or is_passed):
                self._release(other, split)
        run = run or self._begin(epoch, resume, changes, status.origin)
        run.only_reader = None if run.claims else split
        run.claims += 1
        run.readers.add(split)
        self._begun.add(epoch)
        self._looks.pop(epoch, None)
        status.run = run
        status.loop = Loop(epoch, next(self._ids))
        status.next_epoch = epoch + 1
        status.has_named = False
        if status.resume and status.resume.epoch < epoch:
            status.resume = None
        self._move(status, Event.CLAIM)
        return run

    def finish(self, split: int, loop: int) -> None:
        run = self.run_of(split, loop)
        run.only_reader = None
        if run.resume:
            self.splits[split].resume = None
        self._end_loop(split, Event.FINISH)

    def leave(self, split: int, loop: int) -> None:
        self.run_of(split, loop)
        self._end_loop(split, Event.LEAVE)

    def undo_look(self, split: int, loop: int) -> bool:
        """Leave a loop as if it had never begun, unless the split has named a later epoch."""
        run, status = self.run_of(split, loop), self.splits[split]
        if status.has_named and status.next_epoch != run.epoch:
            return False
        run.readers.remove(split)
        run.claims, run.only_reader = run.claims - 1, None
        status.next_epoch = run.epoch
        self._move(status, Event.LEAVE)
        if not run.claims:  # No peer has a row of it, so nothing need be held.
            self._drop(run)
            self._begun.discard(run.epoch)
        return True

    def set_epoch(self, split: int, epoch: int) -> None:
        status = self._accept(split, Event.SET_EPOCH)
        # An epoch that no other split has begun can be taken back, as if it had never started.
        looked = [r for r in self.runs if r.only_reader == split and r.epoch >= epoch]
        looked = [run for run in looked if run.epoch == epoch or run is not status.run]
        undone = {run.epoch for run in looked}
        undone |= {e for e, reader in self._looks.items() if reader == split and e >= epoch}
        if epoch not in undone and not self._awaiting(split, epoch, None):
            self._check_can_begin(split, epoch)
        for run in looked:  # No peer has a row of these, so they can start afresh.
            if run is status.run:
                self._end_loop(split, Event.LEAVE)
            self._drop(run)
        self._begun -= undone
        self._looks = {e: reader for e, reader in self._looks.items() if e not in undone}
        status.next_epoch, status.has_named = epoch, True
        self._move(status, Event.SET_EPOCH)

    def load(self, split: int, state: State, origin: int = 0) -> None:
        """Every split must load the same state. Once one has, it may start over with another."""
        self._accept(split, Event.LOAD)
        if state != self._state:
            if self._state and split not in self._loaded:
                raise self._other_state(
                    f"split {split} loaded {state}; give every rank a copy of rank 0's state"
                )
            self._state, self._loaded = state, set()
            for run in list(self.runs):
                for member in run.members - run.readers:
                    self._release(run, member)
        self._loaded.add(split)
        self.change(split, state, origin)

    def change(self, split: int, state: State, origin: int) -> None:
        """The split goes on from `state` under another origin. Each split gets there by itself."""
        status = self._accept(split, Event.LOAD)
        for run in list(self.runs):
            if run is status.run or run.origin < origin:
                self._release(run, split)
        status.next_epoch, status.resume, status.has_named = state.epoch, state, False
        status.origin = origin
        self._move(status, Event.LOAD)

    def close(self, split: int) -> None:
        self._end_split(split, Event.CLOSE, f"split {split} is closed: close() was called on it")

    def cut_off(self, split: int, reason: str) -> None:
        self._end_split(split, Event.CUT_OFF, reason)

    # Runs that no event of a split's asks for

    def begin_early(self, epoch: int, changes: Changes, origin: int = 0) -> EpochRun | None:
        """Run `epoch` before any claim, if it has never run and some split may read it."""
        if epoch in self._begun or any((r.epoch, r.origin) == (epoch, origin) for r in self.runs):
            return None
        open_splits = (each for each in self.splits if not each.end and each.origin == origin)
        wanted = any(status.next_epoch <= epoch for status in open_splits)
        return self._begin(epoch, None, changes, origin) if wanted else None

    def owed(self, split: int) -> list[EpochRun]:
        """The runs that the split is reading or headed for. Others hold its rows just in case."""
        status, runs = self.splits[split], dict[int, EpochRun]()
        for run in self.runs:
            if split in run.members and split not in run.readers and run.epoch >= status.next_epoch:
                resumes = status.resume is not None and status.resume.epoch == run.epoch
                start = status.resume if resumes else None
                if (run.origin, run.resume) == (status.origin, start):
                    runs.setdefault(run.epoch, run)
        return [status.run, *runs.values()] if status.run else list(runs.values())

    def release_unowed(self, split: int) -> None:
        """Stop holding rows just in case. If the split comes back for them, they run again."""
        owed = self.owed(split)
        for run in list(self.runs):
            if run not in owed:
                self._release(run, split)

    # Questions

    def is_current(self, split: int, loop: int) -> bool:
        status = self.splits[split]
        return status.mode is Mode.READING and status.loop is not None and status.loop.id == loop

    def run_of(self, split: int, loop: int) -> EpochRun:
        status = self.splits[split]
        if not (self.is_current(split, loop) and status.run):
            raise SplitError(status.end or SUPERSEDED)
        return status.run

    def take_released(self) -> list[tuple[EpochRun, int]]:
        """Each run and split that have parted since the last call."""
        released, self._released = self._released, []
        return released

    # Steps that the events share

    def _accept(self, split: int, event: Event) -> SplitStatus:
        status = self.splits[split]
        if event not in TRANSITIONS[status.mode]:
            raise SplitError(status.end or SUPERSEDED)
        return status

    def _move(self, status: SplitStatus, event: Event) -> None:
        status.mode = TRANSITIONS[status.mode][event]
        if status.mode is not Mode.READING:
            status.run = None

    def _end_loop(self, split: int, event: Event) -> None:
        status = self._accept(split, event)
        assert status.run
        self._release(status.run, split)
        self._move(status, event)

    def _end_split(self, split: int, event: Event, reason: str) -> None:
        status = self._accept(split, event)
        for run in list(self.runs):
            self._release(run, split)
        status.end = status.end or reason
        self._move(status, event)

    def _drop(self, run: EpochRun) -> None:
        for member in list(run.members):
            self._release(run, member)

    def _release(self, run: EpochRun, split: int) -> None:
        if split in run.members:
            run.members.remove(split)
            run.readers.discard(split)
            self._released.append((run, split))
            if not run.members:
                self.runs.remove(run)
                if run.only_reader is not None:
                    self._looks[run.epoch] = run.only_reader

    def _begin(self, epoch: int, resume: State | None, changes: Changes, origin: int) -> EpochRun:
        # When one split goes back to an epoch, its peers are likely to do the same.
        back = resume is not None or epoch <= max(self._begun, default=-1)
        members = {
            split
            for split, status in enumerate(self.splits)
            if not status.end and status.origin <= origin and (back or status.next_epoch <= epoch)
        }
        self.runs.append(run := EpochRun(epoch, resume, members, changes=changes, origin=origin))
        return run

    def _awaiting(self, split: int, epoch: int, resume: State | None) -> EpochRun | None:
        origin = self.splits[split].origin
        for run in self.runs:
            awaited = split in run.members and split not in run.readers
            if awaited and (run.epoch, run.resume, run.origin) == (epoch, resume, origin):
                return run
        return None

    def _check_can_begin(self, split: int, epoch: int) -> None:
        if epoch in self._begun and not self._repeatable:
            raise SplitError(
                f"split {split} cannot read epoch {epoch}: that epoch has already been handed "
                "out, and reading it again could give other rows. Call set_epoch() with a later "
                "epoch on every rank, or pass deterministic=True to the split"
            )

    def _check_loads(self, split: int) -> None:
        if self._state is None:
            return
        missing = [] if split in self._loaded else [split]
        if not self.splits[split].loop and len(self._loaded) < len(self.splits):
            begun = (peer for peer, status in enumerate(self.splits) if status.loop)
            missing += (peer for peer in begun if peer not in self._loaded)
        if missing:
            raise self._other_state(
                f"split {missing[0]} began to read without it; call load_state_dict() on every "
                "rank before it iterates"
            )

    def _other_state(self, other: str) -> StateError:
        first = f"split {min(self._loaded)} loaded {self._state}"
        return StateError(f"ranks loaded different states: {first}, and {other}")
