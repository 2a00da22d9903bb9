"""Progress lines on standard error, for work that turns out to take a while."""

import sys
import time


class ProgressLine:
    """`text` is formatted with the count so far."""

    def __init__(self, text: str, every_s: float = 2.0) -> None:
        self._text, self._every_s = text, every_s
        self._done, self._shown_at = 0, time.monotonic()

    def add(self, count: int) -> None:
        self._done += count
        if time.monotonic() - self._shown_at >= self._every_s:
            print(self._text.format(self._done), file=sys.stderr, flush=True)
            self._shown_at = time.monotonic()
