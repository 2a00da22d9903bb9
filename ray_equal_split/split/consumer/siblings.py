"""Notices if each rank has called `streaming_split` for itself, and kept only its own split.

Each rank would then run a pipeline of its own, so some rows would reach several ranks and other
rows none. That is refused.
"""

import os
import sys
from weakref import WeakKeyDictionary, WeakSet

from ray.data import Dataset

from ... import _ray
from ..errors import SplitError

# Of each Dataset: the splits that were read here while no other split of their call could be.
_lone_splits: "WeakKeyDictionary[Dataset, set[tuple[int, int]]]" = WeakKeyDictionary()


class Siblings:
    """What the process that made some splits knows of them.

    Attributes:
        alive: The links of those that it still holds.
        were_sent: Whether any has been pickled, as it is on its way to another process.
    """

    def __init__(self, ds: Dataset, shards: int) -> None:
        self.alive: WeakSet[object] = WeakSet()
        self.were_sent = shards == 1  # Then there is nothing to share out.
        self._lone = _lone_splits.setdefault(ds, set())
        self._read = set[int]()

    def check(self, split: int, n: int) -> None:
        """Raise if this split is about to be read, and its peers are evidently other processes'."""
        self._read.add(split)
        if self.were_sent or len(self._read) > 1:
            return
        if is_lone := len(self.alive) == 1:
            self._lone.add((n, split))
        is_one_of_several = not _ray.is_driver() or sum(n == of for of, _ in self._lone) > 1
        if _is_one_of_several_ranks() or (is_lone and is_one_of_several):
            raise SplitError(
                f"split {split} of {n} is read by the process that made it, and no other split was "
                "handed out. If each rank calls streaming_split, their rows overlap. Call it once "
                "and pass the splits on, or use ray_equal_split.torch.distributed_split, or under "
                "Ray Train EqualSplitConfig"
            )


def _is_one_of_several_ranks() -> bool:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return dist.get_world_size() > 1
    return os.environ.get("WORLD_SIZE", "1") not in ("", "1")
