"""Where a job's epochs start and how long they are, which is all that a loaded state changes."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from ray.data import Dataset

from ..dataset import SplitDataset
from ..errors import StateError
from ..threads import SharedWork
from .resumption import Resumption, Seeking
from .state import State
from .tracking import Tracker

CountRows = Callable[[Dataset, int, Tracker | None], Awaitable[int]]  # In an epoch, by a run.


class Origin:
    """The one owner of what the job has taken over from a state.

    Attributes:
        resumption: Runs the dataset from any place. On a corpus it holds the saved mixtures.
        lengths: The rows of each epoch that has been counted.
    """

    def __init__(self, data: SplitDataset, count_rows: CountRows) -> None:
        self._count_rows = count_rows
        self._data, self._counts = data, data.options.epoch_rows == "count"
        self.resumption = self._fresh = Resumption.of(data)
        self.lengths: dict[int, int] = {}
        self._state: State | None = None
        self._counting = SharedWork[int](keep=False)
        self._adopting = SharedWork[tuple[State, Resumption]](keep=True)

    async def length(self, epoch: int, may_count: bool) -> int | None:
        """The rows that an epoch has over all shards, before they are evened out."""
        if (fixed := self._data.options.layout.fixed_rows) is not None:
            return fixed
        if self._data.total is not None and not self.resumption.is_remixed(epoch):
            return self._data.total
        if not (may_count and self._counts):
            return None
        if epoch not in self.lengths:
            lengths, key = self.lengths, (epoch, self.resumption)
            lengths[epoch] = await self._counting.result(key, lambda: self._count(epoch))
            return lengths[epoch]
        return self.lengths[epoch]

    async def prepare(self, state: State, check: bool, remix: bool) -> tuple[State, Resumption]:
        """Check a state, and return the arguments for `go_on`. All ranks share the work."""
        request = state, check, remix, state.lengths
        return await self._adopting.result(request, lambda: self._adopt(state, check, remix))

    def go_on(self, state: State, resumption: Resumption) -> None:
        """From now on, read as the job that saved `state` would."""
        known = self.lengths if resumption is self.resumption else {}
        self.lengths = known | dict(state.lengths) if self._counts else {}
        self.resumption, self._state = resumption, state

    async def _adopt(self, state: State, check: bool, remix: bool) -> tuple[State, Resumption]:
        saved, interleave = state.position.layout.interleave, self._data.options.interleave
        is_within = state.position.frontier > 0
        then, now = state.position.layout.global_batch, self._data.options.global_batch
        if then != now and (then or is_within):
            if not remix:
                raise StateError(
                    f"the state was saved with global_batch={then}, and this job has "
                    f"global_batch={now}, so its steps would have other rows; use the saved value, "
                    "or pass remix=True to go on with the new one"
                )
            remix = isinstance(self._fresh, Seeking)  # Any other stream must be as it was.
        # Balanced packs are interleaved unasked, so their saved epoch may end as it began.
        if is_within and saved != interleave and (now or not self._data.is_balanced):
            raise StateError(
                f"the state was saved mid-epoch with interleave={saved}, and this job has "
                f"interleave={interleave}{' for its global_batch' * bool(now)}; end this epoch "
                "with the saved job's options"
            )
        if remix or not (check or is_within):  # The data may have changed.
            past = {epoch: rows for epoch, rows in state.lengths.items() if epoch < state.epoch}
            state = replace(state, lengths=past)
        return await self._fresh.adopt(state if check else state.unchecked(), check, remix)

    async def _count(self, epoch: int) -> int:
        """From a run of its own. In a loaded state's epoch, that starts where the job does."""
        state, resumption = self._state, self.resumption
        if not (state and state.seek and state.epoch == epoch):
            return await self._count_rows(resumption.dataset(None), epoch, None)
        tracker = resumption.tracker(epoch, state)
        rest = await self._count_rows(resumption.dataset(state), epoch, tracker)
        return tracker.first_row + rest
