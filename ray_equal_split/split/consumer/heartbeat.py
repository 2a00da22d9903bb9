"""One thread for the whole process reports how far its open loops are.

It has to be a thread: a rank that hangs in an all-reduce runs none of our code.
"""

import contextlib
import os
import threading
import time
from typing import Protocol
from weakref import WeakSet

from ..messages import REPORT_EVERY_S


class Reporter(Protocol):
    """A loop that can tell the coordinator how far it is, for as long as it is open."""

    open: bool

    def report(self) -> None: ...


class Heartbeat:
    """Has each open loop report once a second. Its thread runs only while there is such a loop."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._loops: WeakSet[Reporter] = WeakSet()
        self._lock, self._running = threading.Lock(), False

    def add(self, loop: Reporter) -> None:
        with self._lock:
            self._loops.add(loop)
            if not self._running:
                self._running = True
                threading.Thread(
                    target=self._run, name="ray_equal_split.report", daemon=True
                ).start()

    def _run(self) -> None:
        time.sleep(REPORT_EVERY_S)
        while self._beat():
            time.sleep(REPORT_EVERY_S)

    def _beat(self) -> bool:
        with self._lock:
            loops = [loop for loop in self._loops if loop.open]
            self._running = bool(loops)
        for loop in loops:
            with contextlib.suppress(Exception):  # The loop's own next call will say what is wrong.
                loop.report()
        return bool(loops)


heartbeat = Heartbeat()
