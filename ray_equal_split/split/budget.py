"""How many bytes the coordinator lets a split have at once."""

import math
from dataclasses import dataclass

from .options import SplitOptions

MOST_SPANS = 256  # In one reply.


@dataclass(frozen=True)
class Budget:
    """How many bytes a split may be sent at once, and be ahead of the others.

    They are so few that splits in lockstep do not fill the object store.
    """

    reply: int
    lead: float  # How far locality may put a shard ahead. Stored blocks cost nothing to hold.
    losable: bool = False  # Whether Ray may have to rebuild blocks that a node has lost.

    @classmethod
    def of(
        cls, options: SplitOptions, store_bytes: float, stored: bool, nodes: int = 1
    ) -> "Budget":
        # Interleaved splits all read the same blocks, of which each node holds one copy.
        share = store_bytes / (min(nodes, options.n) if options.interleave else options.n)
        # Each keeps only its own rows of a reply, so that may be larger.
        usual = 8 * 2**20 * min(options.layout.shards if options.interleave else 1, 32)
        reply = min(usual, share / 32, (options.max_lag_bytes or math.inf) / 4)
        losable = nodes > 1 or not stored
        return cls(max(1, int(reply)), math.inf if stored else share / 4, losable)
