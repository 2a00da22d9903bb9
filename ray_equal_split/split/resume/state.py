"""The stored form of a resume state. docs/resume.md describes it, and it never changes in place."""

import copy
import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from ..._common.seekable import BegunChunk
from ..dealing.layout import Layout
from ..dealing.position import Position
from ..errors import StateError

VERSION = 2
_ADDED_IN_2 = ("files", "blocks", "seek")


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
        position = self.position
        layout = asdict(position.layout)
        if self.lengths:
            layout["lengths"] = sorted(map(list, self.lengths.items()))
        body = {
            "version": VERSION,
            "epoch": self.epoch,
            "layout": layout,
            "rows": position.rows,
            "earlier": position.earlier,
            "frontier": position.frontier,
            "pending": [[[rows.start, rows.stop] for rows in shard] for shard in position.pending],
            "fingerprint": self.fingerprint,
            "total": self.total,
            "files": self.files and self.files._asdict(),
            "blocks": list(self.blocks),
            "seek": self.seek and copy.deepcopy(self.seek._asdict()),
        }
        return body | {"checksum": _checksum(body)}

    @classmethod
    def from_dict(cls, saved: Any) -> "State":
        if not isinstance(saved, Mapping):
            raise StateError(f"a state is the dict from state_dict(), not a {type(saved).__name__}")
        version = saved.get("version")
        if type(version) is not int or version < 1:
            raise StateError(f"the state is damaged, or not a split's: its version is {version!r}")
        if version > VERSION:
            raise StateError(
                f"the state has version {version}, and this ray_equal_split reads up to version "
                f"{VERSION}; upgrade it"
            )
        current = cls(0, Position(Layout(1))).to_dict()
        keys = [key for key in current if version > 1 or key not in _ADDED_IN_2]
        if missing := [key for key in keys if key not in saved]:
            raise StateError(f"the state is damaged: it lacks {missing}")
        checksum = _checksum({key: saved[key] for key in keys if key != "checksum"})
        if checksum != saved["checksum"]:
            raise StateError(
                f"the state is damaged: its saved checksum is {saved['checksum']!r}, and its "
                f"content gives {checksum!r}"
            )
        pending = tuple(tuple(range(*rows) for rows in shard) for shard in saved["pending"])
        layout, lengths = _layout_and_lengths(saved["layout"])
        position = Position(layout, saved["rows"], saved["earlier"], saved["frontier"], pending)
        state = cls(saved["epoch"], position, saved["fingerprint"], saved["total"])
        if version == 1:
            return state
        return replace(
            state,
            files=saved["files"] and Files(**saved["files"]),
            blocks=tuple(saved["blocks"]),
            seek=saved["seek"] and Seek(**saved["seek"]),
            lengths=lengths,
        )

    def __str__(self) -> str:
        checksum = self.to_dict()["checksum"]
        return f"epoch {self.epoch}, row {self.position.rows:,} (checksum {checksum})"


def _layout_and_lengths(saved: Mapping[str, Any]) -> tuple[Layout, dict[int, int]]:
    """An older state may have one `counted` length for all epochs. Each is then counted anew."""
    layout = {name: value for name, value in saved.items() if name != "remixed"}
    lengths = dict(layout.pop("lengths", ()))
    if layout.pop("counted", False):
        del layout["epoch_rows"]
    return Layout(**layout), lengths


def _checksum(body: dict[str, Any]) -> str:
    text = json.dumps(body, sort_keys=True, separators=(",", ":"), default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
