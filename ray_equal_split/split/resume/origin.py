"""An `Origin` says where a job's epochs start, how long they are, and which settings hold.

Loading a state or beginning a phase makes a new origin, and each split follows one at a time.
Splits that load the same state, or make the same change at the same place, get the same object. So
they share its work, and none has to wait for another.
"""

import asyncio
import itertools
import json
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace

from ray.data import Dataset

from ..._common.seekable import Change
from ..dataset import SplitDataset
from ..dealing.position import Position
from ..errors import OtherChange, StateError
from ..phases import Phase, change_in
from ..threads import SharedWork, in_background
from .resumption import Resumption, Seeking
from .state import State
from .tracking import Tracker

# Runs an epoch up to so many rows or to its end, and returns the rows that it has found.
CountRows = Callable[[Dataset, int, Tracker | None, float], Awaitable[int]]
Where = tuple[int, int]  # An epoch, and a row of its stream.

_numbers = itertools.count()


class Origin:
    """The one owner of what a job has taken over from a state, and of what its phases have changed.

    Attributes:
        number: An origin that comes from another has a higher one.
        resumption: Runs the dataset from any place. On a corpus it holds the mixtures.
        state: From which it goes on, unless that is the start of training.
        settings: All that phases have changed so far.
        options: The split's, with the `global_batch` that is in force.
        lengths: The rows of each epoch whose length some split has been told.
    """

    def __init__(
        self,
        data: SplitDataset,
        count_rows: CountRows,
        resumption: Resumption,
        state: State | None = None,
        settings: Phase | None = None,
    ) -> None:
        self._data, self._count_rows = data, count_rows
        self.number, self.resumption, self.state = next(_numbers), resumption, state
        self.settings, self.options = settings or {}, data.options
        if "global_batch" in self.settings:
            self.options = replace(data.options, global_batch=self.settings["global_batch"])
        self._counts = self.options.epoch_rows == "count"
        self.lengths = dict(state.lengths) if state and self._counts else {}
        self._counting = SharedWork[int](keep=False)
        self._next: dict[tuple[Where, str], asyncio.Task[Origin]] = {}
        self._made: dict[Where, Phase] = {}

    def total(self, epoch: int) -> int | None:
        """The rows of an epoch's whole stream, if that is known without a run."""
        is_changed = "weights" in self.settings or self.resumption.is_remixed(epoch)
        return None if is_changed else self._data.total

    async def length(self, epoch: int, may_count: bool = True) -> int | None:
        """The rows that an epoch has over all shards, before they are evened out."""
        layout, total = self.options.layout, self.total(epoch)
        if layout.epoch_rows and layout.global_batch:  # A shorter stream is not filled up.
            most = layout.epoch_rows
            return self.lengths.setdefault(epoch, most if total is None else min(most, total))
        if layout.fixed_rows is not None:
            return layout.fixed_rows
        if total is not None or not (may_count and self._counts):
            return total
        if epoch not in self.lengths:
            self.lengths[epoch] = await self._counting.result(epoch, lambda: self._count(epoch))
        return self.lengths[epoch]

    def signed(self, state: State) -> State:
        """The state with the settings, and with the counts, which spare a resume its own."""
        lengths = dict(self.lengths) if self._counts else {}
        return replace(state, lengths=lengths, settings=self.settings)

    async def _state_at(self, epoch: int, row: int) -> State:
        """The state of a corpus at a place that no split has reached yet, by a run of its own."""
        start, layout = self._start_in(epoch), self.options.layout
        if row == (start.position.stream_rows if start else 0):
            return start or await self.resumption.state_before(epoch, layout)
        tracker = self.resumption.tracker(epoch, start)
        dataset = self.resumption.dataset(start)
        await self._count_rows(dataset, epoch, tracker, row - tracker.first_row)
        return await tracker.state(Position(layout, earlier=row, frontier=row), ())

    def _start_in(self, epoch: int) -> State | None:
        return self.state if self.state and self.state.seek and self.state.epoch == epoch else None

    async def _count(self, epoch: int) -> int:
        """From a run of its own. In the epoch of its state, that starts where the job does."""
        start = self._start_in(epoch)
        tracker = self.resumption.tracker(epoch, start) if start else None
        rest = await self._count_rows(self.resumption.dataset(start), epoch, tracker, math.inf)
        return rest + (tracker.first_row if tracker else 0)

    # Loading a state. Only the job's first origin is asked to.

    async def loaded(self, state: State, check: bool, remix: bool, follows: bool) -> "Origin":
        """`follows` says whether the caller can go on with the state's phases."""
        if state.settings and not (follows or remix):
            raise StateError(
                f"the state holds phases, which have changed {', '.join(state.settings)}, and only "
                "Steps can follow those. Load it with Steps. To go on with this job's own options "
                "instead, pass remix=True to load_state_dict()"
            )
        settings = dict(state.settings) if follows else {}
        resumption = self.resumption
        if (change := change_in(settings)) != Change():
            resumption = await resumption.changed(change, is_past=True)
        layout = self._with(resumption, None, settings).options.layout
        saved, is_within = state.position.layout, state.position.frontier > 0
        then, now = saved.global_batch, layout.global_batch
        if then != now and (then or is_within):
            if not remix:
                raise StateError(
                    f"the state was saved with global_batch={then}, and this job has "
                    f"global_batch={now}, so its steps would have other rows; use the saved value, "
                    "or pass remix=True to go on with the new one"
                )
            remix = isinstance(resumption, Seeking)  # Any other stream must be as it was.
        # Balanced packs are interleaved unasked, so their saved epoch may end as it began.
        if is_within and saved.interleave != layout.interleave and (now or self._data.balance == 1):
            raise StateError(
                f"the state was saved mid-epoch with interleave={saved.interleave}, and this job "
                f"has interleave={layout.interleave}{' for its global_batch' * bool(now)}; end "
                "this epoch with the saved job's options"
            )
        if remix or not (check or is_within):  # The data may have changed.
            state = _without_counts(state)
        state, resumption = await resumption.adopt(
            state if check else state.unchecked(), check, remix
        )
        if then != now and (saved.interleave == layout.interleave or not is_within):
            state = state.under(layout)
        origin = self._with(resumption, state, settings)
        if resumption is self.resumption:
            origin.lengths = self.lengths | origin.lengths
        return origin

    def _with(self, resumption: Resumption, state: State | None, settings: Phase) -> "Origin":
        return Origin(self._data, self._count_rows, resumption, state, settings)

    # Phases

    async def check(self, phases: Mapping[int, Phase]) -> None:
        """Raise what would otherwise be raised only when one of these phases begins."""
        for step, phase in phases.items():
            try:
                self._check_balance(phase.get("global_batch"))
                if (change := change_in(phase)) != Change():
                    await self.resumption.changed(change)
            except StateError as error:
                raise StateError(
                    f"the phase at step {step:,} cannot be followed: {error}"
                ) from None

    def _check_balance(self, global_batch: int | None) -> None:
        balance = self._data.balance
        if global_batch and global_batch % balance and balance % global_batch:
            raise StateError(
                f"pack(balance={balance}) makes runs of {balance} packs of like cost, which steps "
                f"of global_batch={global_batch} would mix. Pass a balance that divides every "
                "global_batch of the run"
            )

    def note_change(self, where: Where, phase: Phase) -> None:
        """Raise if another split has made another change at this place."""
        if (made := self._made.setdefault(where, phase)) != phase:
            raise OtherChange(f"this rank has changed {phase}, and another has changed {made}")

    async def after(self, where: Where, phase: Phase, state: State | None = None) -> "Origin":
        """The origin from which the job goes on, if the phase begins at this place.

        Without the `state` at that place, a change of the corpus costs a run up to there.
        """
        key = where, json.dumps(phase, sort_keys=True)
        task = self._next.get(key)
        if task is None or (task.done() and task.exception()):
            task = self._next[key] = in_background(self._after(where, phase, state))
        return await asyncio.shield(task)

    def forget_changes(self) -> None:
        """No split follows it any more, so it need not keep the origins that came from it."""
        self._next, self._made = {}, {}

    async def _after(self, where: Where, phase: Phase, state: State | None) -> "Origin":
        settings, change = self.settings | phase, change_in(phase)
        if change == Change():
            origin = self._with(self.resumption, self.state, settings)
            origin.lengths = self.lengths
            return origin
        state = _without_counts(self.signed(state or await self._state_at(*where)))
        layout = self.options.layout
        if state.position.stream_rows == layout.epoch_rows:  # The rest of this epoch is not read.
            state = await self.resumption.state_before(state.epoch + 1, layout)
        resumption = await self.resumption.changed(change)
        state, resumption = await resumption.adopt(state, check=True, remix=True, is_phase=True)
        return self._with(resumption, state, settings)

    def start_after(self, phase: Phase, state: State) -> State:
        """For an origin that this phase has made at `state`: where its first run begins."""
        start = state if change_in(phase) == Change() else self.state
        assert start
        return start.under(self.options.layout)


def _without_counts(state: State) -> State:
    """The lengths from its epoch on may no longer hold."""
    past = {epoch: rows for epoch, rows in state.lengths.items() if epoch < state.epoch}
    return replace(state, lengths=past)
