"""The two ways to go on from a state, behind one interface.

Any Dataset can be replayed: its pipeline runs from the start, and the consumed rows are passed
over. A corpus can seek: its pipeline starts at the first chunk that is still needed.
"""

import functools
from abc import ABC, abstractmethod
from dataclasses import replace

from ray.data import Dataset

from ... import _ray
from ..._common.seekable import Change, Consumed, Seekable
from ..._common.warn import warn
from ..dataset import SplitDataset
from ..dealing.layout import Layout
from ..dealing.position import Position
from ..errors import StateError
from ..threads import SharedWork, in_thread
from .fingerprint import identify_files
from .mismatch import check_before_run
from .state import Files, Seek, State
from .tracking import ReplayTracker, SeekTracker, Tracker

_NO_SEEK = (
    "This resume computes the consumed part of its epoch again, because another Ray stage follows "
    "read_corpus. To resume at once, do that work in read_corpus(transform=), and let only "
    "tokenize and pack follow."
)
_NO_COUNTS = (
    "This state does not say how many rows its chunk had, so under check_stream=False a transform "
    "that now drops other rows would go unnoticed, and would repeat and skip some."
)


class Resumption(ABC):
    """How a dataset's states are made, checked and gone on from."""

    def __init__(self, data: SplitDataset) -> None:
        self._data = data

    @staticmethod
    def of(data: SplitDataset) -> "Resumption":
        stream = _ray.seekable_stream(data.ds)
        return Seeking(data, stream) if stream else Replay(data)

    def is_remixed(self, epoch: int) -> bool:
        """Whether the epoch began with other data than it ends with."""
        return False

    @abstractmethod
    def dataset(self, state: State | None) -> Dataset:
        """What to run to go on from `state`, or else to start an epoch."""

    @abstractmethod
    def tracker(self, epoch: int, state: State | None) -> Tracker:
        """Follows the blocks of such a run, if it is deterministic."""

    @abstractmethod
    async def state_before(self, epoch: int, layout: Layout) -> State:
        """The state from which this epoch starts."""

    @abstractmethod
    async def changed(self, change: Change, is_past: bool = False) -> "Resumption":
        """For the dataset with this change. `adopt` then goes on with it from a state."""

    @abstractmethod
    async def adopt(
        self, state: State, check: bool, remix: bool, is_phase: bool = False
    ) -> tuple[State, "Resumption"]:
        """`state` as this job goes on from it, and what takes this object's place from then on."""


class Replay(Resumption):
    """For any Dataset. A state names its stream by its files and by hashes of sampled rows."""

    def __init__(self, data: SplitDataset) -> None:
        super().__init__(data)
        self._files = SharedWork[Files | None](keep=True)
        self._has_corpus = bool(_ray.streams_in(data.ds))

    def dataset(self, state: State | None) -> Dataset:
        return self._data.ds

    def tracker(self, epoch: int, state: State | None) -> Tracker:
        return ReplayTracker(self._data, epoch, self._identify_files, state)

    async def state_before(self, epoch: int, layout: Layout) -> State:
        files = await self._identify_files()
        return State(epoch, Position(layout), total=self._data.total, files=files)

    async def changed(self, change: Change, is_past: bool = False) -> Resumption:
        raise StateError(
            "weights and max_length can only change in a Dataset from read_corpus that nothing "
            "but tokenize and pack follows. On any other Dataset, a phase can change only "
            "global_batch"
        )

    async def adopt(
        self, state: State, check: bool, remix: bool, is_phase: bool = False
    ) -> tuple[State, Resumption]:
        if remix or (state.seek and (check or state.position.frontier)):
            raise _needs_corpus("this job does not read", remix)
        files = await self._identify_files() if state.files else None
        check_before_run(state, self._data.total, files)
        if self._has_corpus and state.position.frontier:
            warn(_NO_SEEK)
        return replace(state, seek=None), self

    async def _identify_files(self) -> Files | None:
        """None if the files cannot be opened just now. The next call tries again."""

        def identify() -> Files | None:
            ds = self._data.ds
            known = [mark for stream in _ray.streams_in(ds) for mark in stream.file_hashes()]
            return identify_files(_ray.input_files(ds), known)

        try:
            return await self._files.result(None, lambda: in_thread(identify))
        except (OSError, NotImplementedError) as error:  # Such as a server that cannot seek.
            warn(f"A resume will not check the dataset's files: {error}")
            return None


class Seeking(Resumption):
    """For a corpus with no other Ray stage behind it. A state names a block of a chunk."""

    def __init__(self, data: SplitDataset, stream: Seekable) -> None:
        super().__init__(data)
        self._stream = stream

    def is_remixed(self, epoch: int) -> bool:
        return self._stream.is_remixed(epoch)

    def dataset(self, state: State | None) -> Dataset:
        chunk, block = (state.seek.chunk, state.seek.block) if state and state.seek else (0, 0)
        return _ray.seek(self._data.ds, stream=self._stream, first=chunk, block=block)

    def tracker(self, epoch: int, state: State | None) -> Tracker:
        return SeekTracker(self._stream, epoch, state)

    async def state_before(self, epoch: int, layout: Layout) -> State:
        seek = Seek(0, 0, 0, 0, "", self._stream.describe(epoch, 0))
        return State(epoch, Position(layout), seek=seek)

    async def changed(self, change: Change, is_past: bool = False) -> Resumption:
        try:
            return Seeking(self._data, await in_thread(self._stream.changed, change, is_past))
        except (TypeError, ValueError) as error:
            raise StateError(str(error)) from None

    async def adopt(
        self, state: State, check: bool, remix: bool, is_phase: bool = False
    ) -> tuple[State, Resumption]:
        seek = state.seek
        if not seek:  # It was saved on Ray's own readers, which hash their files in another way.
            if remix:
                raise _needs_corpus("the state does not come from", remix)
            check_before_run(state, self._data.total, None)
            return state, self
        position, layout = state.position, state.position.layout

        consumed = Consumed(
            seek.block, seek.row, position.frontier, position.unread, layout.step_rows
        )
        resume = functools.partial(
            self._stream.resumed,
            remix=remix,
            check=check,
            chunks=seek.chunks,
            consumed=consumed,
            is_phase=is_phase,
        )
        try:
            stream = await in_thread(resume, seek.stream, state.epoch, seek.begun)
        except OSError:  # That says nothing about the stream.
            raise
        except ValueError as error:
            raise StateError(f"the stream differs from the saved one: {error}") from None
        seeking = Seeking(self._data, stream)
        if stream.warning:
            warn(stream.warning)
        if stream.moves_on:  # The rows so far stay counted, and the next chunk follows them.
            rows, chunk = position.stream_rows, seek.begun
            seek = Seek(chunk, 0, rows, chunk, "", stream.describe(state.epoch, chunk))
            return replace(state.under(layout), seek=seek), seeking
        if not check and any(chunk.rows is None for chunk in seek.chunks):
            warn(_NO_COUNTS)
        seek = seek._replace(stream=stream.describe(state.epoch, seek.chunk))
        return replace(state, seek=seek), seeking


def _needs_corpus(subject: str, remix: bool) -> StateError:
    return StateError(
        f"{subject} a corpus with no other Ray stage behind it, which "
        f"{'remix=True' if remix else 'this state'} needs; use the saved job's stages"
    )
