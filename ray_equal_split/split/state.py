"""The stored form of a resume state. docs/resume.md describes it, and it never changes in place."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from .errors import StateError
from .options import Layout
from .position import Position

VERSION = 1


@dataclass(frozen=True)
class State:
    epoch: int
    position: Position
    fingerprint: str = ""  # Of rows before the position's frontier.
    total: int | None = None  # The dataset's row count, if known without running it.

    def to_dict(self) -> dict[str, Any]:
        position = self.position
        body = {
            "version": VERSION,
            "epoch": self.epoch,
            "layout": asdict(position.layout),
            "rows": position.rows,
            "earlier": position.earlier,
            "frontier": position.frontier,
            "pending": [[[rows.start, rows.stop] for rows in hand] for hand in position.pending],
            "fingerprint": self.fingerprint,
            "total": self.total,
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
        keys = cls(0, Position(Layout(1))).to_dict()
        if missing := [key for key in keys if key not in saved]:
            raise StateError(f"the state is damaged: it lacks {missing}")
        checksum = _checksum({key: saved[key] for key in keys if key != "checksum"})
        if checksum != saved["checksum"]:
            raise StateError(
                f"the state is damaged: its saved checksum is {saved['checksum']!r}, and its "
                f"content gives {checksum!r}"
            )
        pending = tuple(tuple(range(*rows) for rows in hand) for hand in saved["pending"])
        position = Position(
            Layout(**saved["layout"]), saved["rows"], saved["earlier"], saved["frontier"], pending
        )
        return cls(saved["epoch"], position, saved["fingerprint"], saved["total"])

    def __str__(self) -> str:
        checksum = self.to_dict()["checksum"]
        return f"epoch {self.epoch}, row {self.position.rows:,} (checksum {checksum})"


def _checksum(body: dict[str, Any]) -> str:
    text = json.dumps(body, sort_keys=True, separators=(",", ":"), default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
