"""A split's connection to its coordinator, and to the blocks that it is dealt."""

import os
from collections.abc import Awaitable, Callable
from concurrent import futures
from multiprocessing.context import get_spawning_popen
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray
from ray.exceptions import GetTimeoutError, OwnerDiedError, RayActorError, RayTaskError

from ..._ray import connection, is_driver, redeemed
from ..coordinator.actor import Coordinator
from ..errors import SplitError
from ..messages import Span
from ..options import SplitOptions
from .siblings import Siblings

P = ParamSpec("P")
T = TypeVar("T")
Method = Callable[Concatenate[Coordinator, P], Awaitable[T]]
OwnMethod = Callable[Concatenate[Coordinator, int, P], Awaitable[T]]  # It takes a split.

# A fetch that is given up starts anew, so it gets the time that a slow network would need.
_PATIENCE_S, _SLOW_BYTES_PER_S = 0.5, 10 * 2**20

NOT_FOR_WORKERS = (
    "a SplitIterator cannot be read by a plain DataLoader or its worker processes, which would "
    "hang or repeat rows; use ray_equal_split.torch.data_loader(split, ...) instead"
)


class Link:
    """One split's handle on its coordinator. It makes the calls, and fetches blocks.

    A call names a method of `Coordinator` itself, and not a string, so that mypy checks its
    arguments.
    """

    def __init__(self, coordinator: Any, split: int, options: SplitOptions) -> None:
        self.split, self.options = split, options
        self.coordinator = coordinator
        self._pid, self._is_connected = os.getpid(), connection()
        self._told: Any = None
        self.siblings: Siblings | None = None  # In the process that called `streaming_split`.

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen():
            raise SplitError(NOT_FOR_WORKERS)
        if self.siblings:
            self.siblings.were_sent = True
        return Link, (self.coordinator, self.split, self.options)

    @property
    def forked(self) -> bool:
        """Whether this is a forked child, which lacks Ray's threads, so that a call would hang."""
        return os.getpid() != self._pid

    @property
    def connected(self) -> bool:
        """False after `ray.shutdown`, when a call would make Ray start a new cluster."""
        return self._is_connected()

    def _need_connection(self) -> None:
        if not self.connected:
            raise SplitError(f"split {self.split} ended with ray.shutdown(); make new splits")

    def send(self, method: Method[P, T], *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]:
        if self.forked:
            raise SplitError(NOT_FOR_WORKERS)
        self._need_connection()
        return getattr(self.coordinator, method.__name__).remote(*args, **kwargs)

    def tell(self, method: Method[P, None], *args: P.args, **kwargs: P.kwargs) -> None:
        """Make a call without waiting for its answer.

        The next call waits for it first, since an async actor may run calls in any order.
        """
        self._told = self.send(method, *args, **kwargs)

    def call(self, method: Method[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        if (told := self._told) is not None and not self.forked:
            self._get(told)
        return self._get(self.send(method, *args, **kwargs))

    def ask(self, method: OwnMethod[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """A `call` about this split."""
        return self.call(method, self.split, *args, **kwargs)

    def fetch(self, tickets: list[Any]) -> list[tuple[Any, Span]]:
        """Return (block, span) for each ticket. If that takes long, redeem the tickets again.

        If one thread drops a reference just as another receives it, Ray forgets where the object
        is, and `ray.get` waits for ever. Receiving the reference once more mends that.
        """
        patience = 1
        while True:
            self._need_connection()
            spans: list[Span] = list(map(redeemed, tickets))
            nbytes = {span.ref: span.block_bytes for span in spans}
            timeout_s = patience * (_PATIENCE_S + sum(nbytes.values()) / _SLOW_BYTES_PER_S)
            try:
                blocks = dict(zip(nbytes, self._get(list(nbytes), timeout_s), strict=True))
                return [(blocks[span.ref], span) for span in spans]
            except GetTimeoutError:
                patience *= 2  # It may only be slow.

    def _get(self, refs: Any, timeout_s: float | None = None) -> Any:
        self._need_connection()
        try:
            if is_driver() and not isinstance(refs, list):
                return self._wait_outside_ray(refs)
            return ray.get(refs, timeout=timeout_s)
        except RayTaskError as error:
            if isinstance(error.cause, SplitError):
                # Ray's error sits in a reference cycle, which must not keep this split alive.
                error.__traceback__ = None
                raise type(error.cause)(*error.cause.args) from None
            raise
        except (RayActorError, OwnerDiedError) as error:
            self._need_connection()  # `ray.shutdown` ends the coordinator too, and is the cause.
            if isinstance(refs, list) and isinstance(error, RayActorError):
                raise  # Of blocks, so it is about an actor of the pipeline.
            raise SplitError(
                f"the coordinator of split {self.split} has died, or the process that made the "
                f"splits has, so the rest of its rows are gone. Ray says: {error}"
            ) from error

    def _wait_outside_ray(self, ref: Any) -> Any:
        """The answer to a call, awaited without `ray.get`.

        A prefetching thread may still wait long after its loop was left, and a thread in `ray.get`
        crashes a driver that shuts down or exits (ray-project/ray#31145).
        """
        answer = ref.future()
        try:
            while not futures.wait([answer], timeout=1).done:
                self._need_connection()
            return answer.result()
        finally:
            del answer  # It holds its error, whose traceback holds this frame.
