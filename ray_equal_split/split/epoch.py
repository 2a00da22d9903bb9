"""One run of one epoch: it pulls blocks whenever a split runs dry, and wakes those that wait."""

import asyncio
import secrets
from collections.abc import Callable, Iterable

from .dealing import Dealer, too_short
from .errors import StateError
from .fingerprint import Fingerprint
from .ledger import Ledger
from .messages import Span
from .queues import EqualQueues, SharedQueue
from .source import Source
from .state import State
from .streams import open_stream


class Epoch:
    """All of it runs on the coordinator's event loop, so it needs no locks."""

    def __init__(
        self,
        source: Source,
        number: int,
        resume: State | None,
        splits: Iterable[int],
        backlog: list[int],
        opening: int,
        before_pull: Callable[[], None],
    ) -> None:
        options = source.options
        self.number, self.resume = number, resume
        self.members = set(splits)  # Splits that have yet to finish it or leave it.
        self.readers: set[int] = set()  # Members that have begun.
        self.claims = 0
        self.only_reader: int | None = None  # The one split that has begun, until it finishes.
        self.staggered = False  # Some split left it without having trained beside the others.
        self.seed = number if options.deterministic else secrets.randbits(63)
        self.taken = dict.fromkeys(self.members, 0)

        self._source, self._before_pull = source, before_pull
        self._ledger, self._fingerprint = Ledger(), Fingerprint()
        self.dealer = Dealer(
            options.layout,
            resume.position if resume else None,
            homes=((split // options.replicas, node) for split, node in enumerate(options.nodes)),
            opening=1 if options.deterministic else opening,
            ledger=self._ledger if options.deterministic else None,
        )
        self._queues = (
            EqualQueues(options, self.dealer, self.members, source.budget, backlog)
            if options.equal
            else SharedQueue(options.nodes)
        )
        self._waiting: dict[int, asyncio.Future[None]] = {}
        self._passed = 0  # Rows that the fastest split has read.
        self._error: Exception | None = None
        self._pump: asyncio.Task[None] | None = None

        layout, total = options.layout, source.total
        needed = layout.shards * (layout.rows_per_split or 0)
        if total is not None and total < needed and layout.remainder == "drop":
            raise too_short(layout, total)
        self._stream = open_stream(source, number)
        self.ended = False

    def join(self, split: int) -> None:
        self.staggered |= self.claims > len(self.readers)
        self.only_reader = None if self.claims else split
        self.claims += 1
        self._source.stats = self._stream.stats
        self.readers.add(split)

    async def take(self, split: int) -> tuple[list[Span], bool]:
        """The split's next spans and whether they are its last."""
        while split in self.members and not (self._queues.has(split) or self.ended):
            if split not in self._waiting:
                self._waiting[split] = asyncio.get_running_loop().create_future()
            self._start_pump()
            await self._waiting[split]
        if split not in self.members:
            return [], False
        spans = self._queues.take(split)
        if self._error and not spans:  # Only now, so that every split fails at the same step.
            raise self._error.with_traceback(None)
        self._passed = max(self._passed, self.taken[split])
        self.taken[split] += sum(len(span.rows) for span in spans)
        return spans, self.ended and not self._error and not self._queues.has(split)

    def leave(self, split: int) -> None:
        """Hold nothing more for `split`. The last one to leave stops the pipeline."""
        self.members.remove(split)
        self.readers.discard(split)
        self._queues.drop(split)
        if waiter := self._waiting.pop(split, None):
            waiter.set_result(None)
        if not self.members:
            self._end()
            if self._pump:
                self._pump.cancel()
                self._pump = None  # Its traceback would keep this epoch, and so blocks, alive.

    async def state(self, rows: int) -> State:
        position = self._ledger.position(rows)
        fingerprint = await self._fingerprint.before(position.frontier)
        return State(self.number, position, fingerprint, self._source.total)

    async def pipeline_has_run(self) -> bool:
        """Wait until the pipeline has no work left. False if there is no point in a next one."""
        await self._stream.has_run()
        return bool(self.members) and not self._error

    def _start_pump(self) -> None:
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._pull_while_needed())

    async def _pull_while_needed(self) -> None:
        try:
            while not self.ended and self._waiting:
                if await self._pull():
                    self._end()
                elif self._waiting and self._queues.has(next(iter(self._waiting))):
                    self._wake()  # All splits gain rows together, so one stands for all.
                await asyncio.sleep(0)
        except Exception as error:
            self._error = error
            self._end()

    async def _pull(self) -> bool:
        self._before_pull()
        dealer = self.dealer
        # The part of the stream that the leader is done with, counting what a resume skips.
        passed = dealer.start.stream_rows + self._passed * dealer.layout.shards
        blocks, last = await self._stream.pull(passed)
        if self._source.options.deterministic:
            for block in blocks:
                self._fingerprint.add(block)
            if dealer.seen < dealer.start.frontier <= dealer.seen + sum(b.rows for b in blocks):
                await self._check_stream()
        return self._queues.add(blocks, last)

    async def _check_stream(self) -> None:
        assert self.resume
        saved, rows = self.resume.fingerprint, self.resume.position.frontier
        if saved and saved != (current := await self._fingerprint.before(rows)):
            raise StateError(
                f"the stream differs from the saved one: its first {rows:,} rows have the "
                f"fingerprint {current}, and the saved fingerprint is {saved}. Use the same files, "
                "seeds and packing options. If only the rows' content changes from run to run, as "
                "with random augmentation, pass check_stream=False to load_state_dict()"
            )

    def _wake(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for waiter in waiting.values():
            waiter.set_result(None)

    def _end(self) -> None:
        if not self.ended:
            self.ended = True
            self._stream.stop()
            self._wake()
