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
    witness      On any other Dataset of unknown length, a row near the frontier, and its hash.
    settings     What the phases that have begun have changed.
    run          What `Steps` keeps: its phases, and its counts of tokens.
    checksum     SHA-256 of the other keys as compact, sorted JSON, cut to 16 hex digits.

`witness`, `settings` and `run` are left out if they are empty.
"""

import json
from collections.abc import Mapping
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
    chunks: tuple[BegunChunk, ...] = ()  # Those from `chunk` up to `begun`.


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
    witness: tuple[int, str] | None = field(default=None, compare=False)
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False)
    run: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @property
    def where(self) -> tuple[int, int]:
        """Its epoch, and the rows of that epoch's stream that are consumed."""
        return self.epoch, self.position.stream_rows

    def unchecked(self) -> "State":
        """A copy without what identifies the stream's content. Its chunks' row counts stay."""
        seek = self.seek
        if seek:
            begun = (chunk._replace(lengths=None, first_block=None) for chunk in seek.chunks)
            seek = seek._replace(summary="", chunks=tuple(begun))
        return replace(self, fingerprint="", total=None, files=None, seek=seek, witness=None)

    def under(self, layout: Layout) -> "State":
        """The same place, for a job whose steps are counted from here in that layout."""
        rows = self.position.stream_rows
        return replace(self, position=Position(layout, earlier=rows, frontier=rows))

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
        optional = {"witness": self.witness, "settings": self.settings, "run": self.run}
        body |= {key: value for key, value in optional.items() if value}
        content = json.dumps(body | {"checksum": checksum_of(body)}, separators=(",", ":"))
        return {"version": VERSION, "epoch": self.epoch, "rows": position.rows, "content": content}

    @classmethod
    def from_dict(cls, saved: Any) -> "State":
        body = content_of(saved)
        pending = tuple(tuple(range(*rows) for rows in shard) for shard in body["pending"])
        layout = Layout(**body["layout"])
        seek = body["seek"] and Seek(**body["seek"])
        chunks = tuple(BegunChunk(*chunk) for chunk in seek.chunks) if seek else ()
        return cls(
            body["epoch"],
            Position(layout, body["rows"], body["earlier"], body["frontier"], pending),
            body["fingerprint"],
            body["total"],
            body["files"] and Files(**body["files"]),
            tuple(body["blocks"]),
            seek and seek._replace(chunks=chunks),
            dict(body["lengths"]),
            tuple(body.get("witness", ())) or None,
            body.get("settings", {}),
            body.get("run", {}),
        )

    def __str__(self) -> str:
        checksum = content_of(self.to_dict())["checksum"]
        return f"epoch {self.epoch}, row {self.position.rows:,} (checksum {checksum})"
