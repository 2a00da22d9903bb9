"""Where a job's epochs start and how long they are, which is all that a loaded state changes."""

from dataclasses import replace

from ..dealing import Layout
from ..errors import StateError
from ..resume import State
from .dataset import SplitDataset
from .pipeline import count_rows
from .resume import Resumption
from .threads import SharedWork


class Origin:
    """The one owner of what the job has taken over from a state.

    Attributes:
        resumption: Runs the dataset from any place. On a corpus it holds the saved mixtures.
    """

    def __init__(self, data: SplitDataset) -> None:
        self._data, self._counts = data, data.options.epoch_rows == "count"
        self.resumption = self._fresh = Resumption.of(data)
        self._usual = data.options.layout
        self._counting = SharedWork[int](keep=True)
        self._adopting = SharedWork[tuple[State, Resumption]](keep=True)

    def layout(self, state: State | None = None) -> Layout:
        """That of the epoch which goes on from `state`, or else of a whole epoch."""
        saved = state.position.layout if state else None
        if self._counts and saved and saved.remixed:
            return replace(self._usual, epoch_rows=saved.epoch_rows, counted=True, remixed=True)
        return self._usual

    async def count(self) -> None:
        """Under `epoch_rows="count"`, find an epoch's length, unless a state has given it."""
        if self._counts and not self._usual.counted:
            rows = await self._count_whole()
            if not self._usual.counted:
                self._set_count(rows)

    async def prepare(self, state: State, check: bool, remix: bool) -> tuple[State, Resumption]:
        """Check a state, and return the arguments for `go_on`. All ranks share the work."""
        request = state, check, remix
        return await self._adopting.result(request, lambda: self._adopt(*request))

    def go_on(self, state: State, resumption: Resumption, same_data: bool) -> None:
        """From now on, read as the job that saved `state` would."""
        self.resumption, saved = resumption, state.position.layout
        if self._counts and saved.counted and same_data and not saved.remixed:
            self._set_count(saved.epoch_rows)

    async def _adopt(self, state: State, check: bool, remix: bool) -> tuple[State, Resumption]:
        saved, interleave = state.position.layout, self._data.options.interleave
        if state.position.frontier and saved.interleave != interleave:
            raise StateError(
                f"the state was saved mid-epoch with interleave={saved.interleave}, and this job "
                f"has interleave={interleave}; use the saved value"
            )
        state = state if check else state.unchecked()
        state, resumption = await self._fresh.adopt(state, check, remix)
        if remix and self._counts:
            layout = await self._recounted(state, resumption)
            state = replace(state, position=replace(state.position, layout=layout))
        if self._counts and state.position.layout.remixed:  # It says nothing of later epochs.
            self._set_count(await self._count_whole())
        return state, resumption

    async def _recounted(self, state: State, resumption: Resumption) -> Layout:
        """The state's layout, with the length that its epoch has after a remix."""
        position, rows = state.position, await self._count_whole()
        saved = position.layout
        is_same = saved.epoch_rows == rows and not (saved.remixed or resumption.gave_up)
        is_mixed = bool(position.frontier) and not is_same
        if is_mixed:  # It began with the old rows, so its length is neither the old nor the new.
            tracker = resumption.tracker(state.epoch, state)
            rest = await count_rows(self._data, resumption.dataset(state), state.epoch, tracker)
            rows = max(tracker.first_row + rest, position.earlier + saved.shards * position.rows)
        return replace(saved, rows_per_split=None, epoch_rows=rows, counted=True, remixed=is_mixed)

    async def _count_whole(self) -> int:
        """The rows of a new job's first epoch, from a run of its own if the plan does not tell."""
        data = self._data
        if data.total is not None:
            return data.total
        return await self._counting.result(None, lambda: count_rows(data, data.ds, 0))

    def _set_count(self, rows: int | None) -> None:
        self._usual = replace(self._usual, epoch_rows=rows, counted=True)
