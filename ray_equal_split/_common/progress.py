"""Progress on standard error, for work that turns out to take a while."""

import sys
import time

from tqdm import tqdm


class ProgressLine:
    """A bar on a terminal. Elsewhere a line now and then, if the count has changed.

    `text` is formatted with the count so far. Set `total` before the first `add`, if it is known.
    """

    def __init__(self, text: str, every_s: float = 2.0) -> None:
        self.total: int | None = None
        self._text, self._every_s = text, every_s
        self._done = self._shown = 0
        self._shown_at = time.monotonic()
        self._bar: tqdm | None = None

    def add(self, count: int) -> None:
        self._done += count
        if self._bar is None and time.monotonic() - self._shown_at < self._every_s:
            return
        line = self._text.format(self._done)
        if self._bar is not None:
            self._bar.set_description_str(line, refresh=False)
            self._bar.update(count)
        elif sys.stderr.isatty():
            form = "{desc} {bar} {remaining} left" if self.total else "{desc} {elapsed}"
            self._bar = tqdm(desc=line, total=self.total, initial=self._done, bar_format=form)
        elif self._done != self._shown:
            print(line, file=sys.stderr, flush=True)
            self._shown, self._shown_at = self._done, time.monotonic()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
