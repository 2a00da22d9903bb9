"""A place inside an epoch. It counts rows, because another cluster may cut other blocks."""

from dataclasses import dataclass

from .layout import Layout


@dataclass(frozen=True)
class Position:
    """Consumed are all rows before `frontier`, except those in `pending`."""

    layout: Layout
    rows: int = 0  # Rows that each shard has consumed under this layout, padding included.
    earlier: int = 0  # Rows of the stream that were consumed under other layouts.
    frontier: int = 0
    pending: tuple[tuple[range, ...], ...] = ()  # For each shard, what it would read next.

    @property
    def unread(self) -> list[range]:
        """The `pending` rows of all shards."""
        return [rows for shard in self.pending for rows in shard]

    @property
    def stream_rows(self) -> int:
        return self.frontier - sum(map(len, self.unread))

    @property
    def first_unconsumed(self) -> int:
        return min((rows.start for rows in self.unread), default=self.frontier)

    def consumed_under(self, layout: Layout) -> tuple[int, int]:
        """`earlier` and `rows`, for a job that goes on from here with `layout`."""
        if layout != self.layout:
            return self.stream_rows, 0
        if not layout.global_batch:
            return self.earlier, self.rows
        steps, rest = divmod(self.stream_rows - self.earlier, layout.global_batch)
        # A short step is the epoch's last, and no padding is owed after it.
        return (self.stream_rows, 0) if rest else (self.earlier, steps * layout.own_rows)


def pop_rows(queue: list[range], count: int) -> list[range]:
    """Remove and return the first `count` rows of `queue`, or all if it has fewer."""
    whole = 0
    for rows in queue:
        if len(rows) > count:
            break
        count -= len(rows)
        whole += 1
    taken = queue[:whole]
    del queue[:whole]
    if queue and count > 0:
        taken.append(queue[0][:count])
        queue[0] = queue[0][count:]
    return taken
