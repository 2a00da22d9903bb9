"""Reads the optimizer steps of a whole run from a split. It knows nothing of torch."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

import pyarrow as pa

from ..coordinator.actor import Coordinator
from ..errors import SUPERSEDED, SplitError
from ..messages import LoopPlan, OpenLoop
from ..phases import Phase, Phases, Schedule
from ..resume.state import State
from .iterator import SplitIterator
from .reading import Batching

T = TypeVar("T")


class Numbered(NamedTuple):
    """A step, with its place in the run."""

    number: int
    epoch: int
    item: Any


class StepReader(Generic[T]):
    """Iterates the steps of a split with a `global_batch`, from wherever that split is.

    It counts the steps, and begins each phase at its step. The place in the data belongs to the
    split, so a second reader goes on where the first has stopped. This class and `SplitIterator`
    are two halves of one consumer, which is why it uses the private members of that one.

    Args:
        epochs: The epoch at which the run ends. With `None` it ends at the first empty epoch.
        prepare: Turns each table of this rank's rows of a step into an item, paired with the
            table's length. It may run ahead, and must not refer to this reader's owner: a
            reference cycle would keep the model and the split alive after the owner is dropped.
        max_steps: The step at which the run ends, if that comes first.

    Attributes:
        taken: The steps that have been handed out, over all resumes.
    """

    def __init__(
        self,
        split: SplitIterator,
        epochs: int | None,
        prepare: Callable[[Iterator[pa.Table]], Iterable[tuple[T, int]]],
        max_steps: int | None = None,
        phases: Phases | None = None,
    ) -> None:
        if not split.options.global_batch:
            raise ValueError(
                "Steps needs to know the rows of a step; pass global_batch= to EqualSplitConfig, "
                "distributed_split or streaming_split"
            )
        self._split, self._link, self._prepare = split, split._link, prepare
        self._epochs, self._max_steps = epochs, max_steps or math.inf
        self._plan = self.schedule = Schedule(phases or {})
        if phases:
            self._link.ask(Coordinator.check_phases, phases)
        self.taken = 0
        self._loop: Generator[T, None, None] | None = None  # Over the epoch under way.
        self._epoch = 0  # That of the loop.
        self._has_failed = False

    def __iter__(self) -> "StepReader[T]":
        return self

    def __next__(self) -> Numbered:
        if self._has_failed:
            raise SplitError(
                "these steps have ended with an error, and going on would skip a step. To "
                "continue, load a state with load_state_dict()"
            )
        self._has_failed = True  # A generator that has raised would look like an ended epoch.
        item = self._next_item() if self.taken < self._max_steps else None
        self._has_failed = False
        if item is None:
            self._loop = None
            raise StopIteration
        self.taken += 1
        return Numbered(self.taken - 1, self._epoch, item)

    def fail(self) -> None:
        """The caller could not use the last step, so going on would skip it."""
        self._has_failed = True

    def _next_item(self) -> T | None:
        named = self._begin(phase) if (phase := self.schedule.at(self.taken)) else None
        item = next(self._loop, None) if self._loop else None
        while item is None:
            self._loop = None
            self._split.leave_loop()  # That of an earlier reader.
            place = self._link.ask(Coordinator.place, None)
            if not place.is_before(self._epochs):
                return None
            self._epoch = place.epoch
            plan = self._plan_of(goes_on=place.in_next_epoch().is_before(self._epochs))
            self._loop = self._split.read_tables(Batching(), self._prepare, plan)
            item = next(self._loop, None)
            if named is not None:
                self._split.set_epoch(named)
                named = None
            if item is None and self._epochs is None and not place.row:
                self._check_may_end()
                return None
        return item

    def _begin(self, phase: Phase) -> int | None:
        """Returns the epoch that `set_epoch` has named, since the next loop would forget that."""
        if self._loop is None:
            self._split.leave_loop()
        elif not self._split.is_reading:
            raise SplitError(SUPERSEDED)
        place = self._link.ask(Coordinator.place, self._open_loop())
        self._link.ask(Coordinator.change, phase, self._open_loop())
        self._loop = None
        return None if place.following == place.epoch + 1 else place.following

    def _plan_of(self, goes_on: bool) -> LoopPlan:
        ahead = self.schedule.from_step(self.taken + 1).items()
        upcoming = ((step - self.taken, phase) for step, phase in ahead if step < self._max_steps)
        return LoopPlan(continues=True, goes_on=goes_on, upcoming=next(upcoming, None))

    def _check_may_end(self) -> None:
        if self._max_steps < math.inf:
            raise SplitError(
                f"the data has ended after {self.taken:,} steps, before max_steps="
                f"{self._max_steps:,}. Lower max_steps, or add data or raise max_passes and resume "
                "with remix=True"
            )

    def _open_loop(self) -> OpenLoop | None:
        reading = self._split._reading
        return reading.as_open(self._loop is not None) if reading and reading.open else None

    def __len__(self) -> int:
        if self._epochs is None:
            if self._max_steps == math.inf:
                raise TypeError("Steps with epochs=None have no length")
            return int(self._max_steps)
        phases = self.schedule.from_step(self.taken).items()
        ahead = {step - self.taken: phase for step, phase in phases}
        how = ahead, self._epochs, max(0, self._max_steps - self.taken)
        return self.taken + self._link.ask(Coordinator.steps_left, self._open_loop(), *how)

    def change(self, phase: Phase) -> None:
        """Add a phase that begins with the next step."""
        self._link.ask(Coordinator.check_phases, {self.taken: phase})
        self.schedule = self.schedule.with_live(self.taken, phase)

    def state_dict(self, **counts: Any) -> dict[str, Any]:
        """`counts` are the caller's own, which `load_state_dict` gives back."""
        run = self.schedule.saved_at(self.taken) | counts
        return replace(self._split._state(), run=run).to_dict() | {"step": self.taken}

    def load_state_dict(
        self, state: Mapping[str, Any], remix: bool, check_stream: bool = True
    ) -> Mapping[str, Any]:
        saved, taken = State.from_dict(state), state.get("step", 0)
        schedule = self._plan.resumed(saved.run, taken)
        self._split._load(replace(saved, run={}), check_stream, remix, follows_phases=True)
        self.schedule, self.taken = schedule, taken
        self._loop, self._has_failed = None, False
        return saved.run
