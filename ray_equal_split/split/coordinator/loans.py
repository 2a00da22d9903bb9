"""Keeps the coordinator's references to small blocks until the splits have dropped theirs.

Ray stores a small block in the heap of its owner, which is the coordinator. It frees that memory
only if the owner drops the last reference. If a split does, the block stays for the actor's life.
"""

from collections import deque
from typing import Any

from ..messages import Span

# A split drops a reply when it has the next, and word of that takes a moment to arrive.
_KEPT_REPLIES = 4


class Loans:
    """The small blocks of each split's latest replies."""

    def __init__(self, splits: int) -> None:
        self._refs = [deque[list[Any]](maxlen=_KEPT_REPLIES) for _ in range(splits)]

    def add(self, split: int, spans: list[Span]) -> None:
        self._refs[split].append([span.ref for span in spans if span.small])
