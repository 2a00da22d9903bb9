"""Makes an idle pipeline release its resources to one that cannot start.

An idle pipeline keeps its actors, and its tasks that wait to pass on their output. On a full
cluster another pipeline could then wait for ever. So a pipeline that has produced nothing for a
while *calls for room*: for each resource that it lacks, it changes a key in Ray's key-value store.
Idle pipelines watch the keys of the resources that they hold, and release those. A failure in any
of this is only logged, and ends no epoch.
"""

import functools
import json
import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from ... import _ray

if TYPE_CHECKING:
    from ..._ray import Steering

logger = logging.getLogger("ray_equal_split")

CALL_EVERY_S, LISTEN_EVERY_S = 0.5, 1.0  # Calls come faster, so every look sees a new one.


def _advisory(method: Callable[["Room", "Steering"], bool]) -> Callable[..., bool]:
    @functools.wraps(method)
    def guarded(room: "Room", steering: "Steering | None") -> bool:
        try:
            return steering is not None and method(room, steering)
        except Exception as error:
            room.say_once("error", f"cannot share resources with other pipelines: {error!r}")
            return False

    return guarded


class Room:
    """One pipeline's side of the exchange. It takes at most `most_bytes` beyond its budget."""

    def __init__(self, epoch: int, most_bytes: float) -> None:
        self._epoch, self._most_bytes = epoch, most_bytes
        self._seen: dict[str, bytes] = {}
        self._said: set[str] = set()

    @_advisory
    def call(self, steering: "Steering") -> bool:
        lacking, nowhere = steering.lacking()
        if nowhere:
            self.say_once("nowhere", f"waits for {_listed(nowhere)}, and no node has that much")
        for name, amount in lacking.items():
            _ray.write_key(f"room/{name}", json.dumps([amount, os.urandom(8).hex()]).encode())
        return bool(lacking)

    @_advisory
    def answer(self, steering: "Steering") -> bool:
        """Give up what others have called for since the last look, and say if there was any."""
        seen = self._seen
        self._seen = {name: _ray.read_key(f"room/{name}") or b"" for name in steering.held()}
        new = {name: call for name, call in self._seen.items() if seen.get(name, call) != call}
        lacking = {name: json.loads(call)[0] for name, call in new.items() if call}
        if lacking and steering.bytes_taken >= self._most_bytes:
            self.say_once(
                "full",
                "makes no more room for another pipeline, because its running tasks have already "
                f"produced {self._most_bytes:,.0f} unread bytes. The other pipeline waits until "
                "this one is read or closed",
            )
        elif lacking:
            self.say_once(
                "room",
                f"is idle, and makes room for another that lacks {_listed(lacking)}. Its running "
                "tasks finish, and their output is kept. Its idle actors are stopped, and new "
                "ones start when it is read again",
            )
            steering.make_room(lacking, self._most_bytes)
        return bool(lacking)

    def forget_calls(self) -> None:
        self._seen = {}

    def say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            logger.warning("The pipeline of epoch %d %s.", self._epoch, text)


def _listed(resources: dict[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())
