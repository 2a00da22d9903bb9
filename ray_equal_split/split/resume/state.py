"""The stored form of a resume state. It never changes in place: `migrations` has older versions.

Rows are named by their place in the epoch's stream. A state's `content` has these keys:

    epoch        From 0.
    layout       The `Layout` of the job that saved it.
    rows, earlier, frontier, pending
                 Its `Position`, with each range as `[start, stop]`. Under `interleave` the frontier
                 is the first unconsumed row, and otherwise the end of the last block begun. The
                 last shard's ranges end with the dropped rows, once those are known.
    fingerprint  A chained SHA-256 of the sampled rows before the frontier, cut to 16 hex digits.
    total, files, blocks
                 As in `State`.
    seek         On a corpus, a `Seek`, in place of the four above.
    lengths      Each epoch that was counted, with its rows.
    checksum     SHA-256 of the other keys as compact, sorted JSON, cut to 16 hex digits.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from ..._common.seekable import BegunChunk
from ..dealing.layout import Layout
from ..dealing.position import Position
from .migrations import VERSION, checksum_of, content_of


class Files(NamedTuple):
    """The files that a stream is read from."""

    number: int
    digest: str


class Seek(NamedTuple):
    """Where to start a seekable stream, in place of its first chunk."""

    chunk: int  # The first that a resume needs.
    block: int  # The first of that chunk's that it needs.
    row: int  # That block's first row.
    begun: int  # No chunk from this one on has a consumed row.
    summary: str  # Of that chunk's first block.
    stream: dict[str, Any]  # The stream's own description.

    @property
    def begun_chunks(self) -> list[BegunChunk]:
        """Those from `chunk` up to `begun`."""
        return [BegunChunk(*chunk) for chunk in self.stream.get("begun", ())]

    def with_chunks(self, begun: Iterable[BegunChunk]) -> "Seek":
        chunks = list(map(list, begun))
        return self._replace(stream=self.stream | {"begun": chunks}) if chunks else self


@dataclass(frozen=True)
class State:
    """A place in an epoch, and what identifies the stream that it is a place in."""

    epoch: int
    position: Position
    fingerprint: str = ""  # Of rows before the position's frontier.
    total: int | None = None  # The dataset's row count, if known without running it.
    files: Files | None = None
    blocks: tuple[int, ...] = ()  # Of each reader, where the order of rows depends on that.
    seek: Seek | None = None
    # The rows of each epoch that was counted. Ranks may have asked for those at different times.
    lengths: Mapping[int, int] = field(default_factory=dict, compare=False)

    def unchecked(self) -> "State":
        """A copy without what identifies the stream's content. Its chunks' row counts stay."""
        seek = self.seek
        if seek:
            begun = (chunk._replace(lengths=None, first_block=None) for chunk in seek.begun_chunks)
            seek = seek.with_chunks(begun)._replace(summary="")
        return replace(self, fingerprint="", total=None, files=None, seek=seek)

    def to_dict(self) -> dict[str, Any]:
        """Its keys never vary, since a distributed checkpoint loads only those of a fresh state."""
        position = self.position
        body = {
            "epoch": self.epoch,
            "layout": asdict(position.layout),
            "rows": position.rows,
            "earlier": position.earlier,
            "frontier": position.frontier,
            "pending": [[[rows.start, rows.stop] for rows in shard] for shard in position.pending],
            "fingerprint": self.fingerprint,
            "total": self.total,
            "files": self.files and self.files._asdict(),
            "blocks": list(self.blocks),
            "seek": self.seek and self.seek._asdict(),
            "lengths": sorted(self.lengths.items()),
        }
        content = json.dumps(body | {"checksum": checksum_of(body)}, separators=(",", ":"))
        return {"version": VERSION, "epoch": self.epoch, "rows": position.rows, "content": content}

    @classmethod
    def from_dict(cls, saved: Any) -> "State":
        body = content_of(saved)
        pending = tuple(tuple(range(*rows) for rows in shard) for shard in body["pending"])
        layout = Layout(**body["layout"])
        return cls(
            body["epoch"],
            Position(layout, body["rows"], body["earlier"], body["frontier"], pending),
            body["fingerprint"],
            body["total"],
            body["files"] and Files(**body["files"]),
            tuple(body["blocks"]),
            body["seek"] and Seek(**body["seek"]),
            dict(body["lengths"]),
        )

    def __str__(self) -> str:
        checksum = content_of(self.to_dict())["checksum"]
        return f"epoch {self.epoch}, row {self.position.rows:,} (checksum {checksum})"
