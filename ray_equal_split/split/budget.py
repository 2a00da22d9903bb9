"""How many bytes the coordinator lets a split have at once."""

import math
from dataclasses import dataclass

from .._common.runs import ceil_div
from .options import SplitOptions

MOST_SPANS = 256  # In one reply.
_REPLY_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Budget:
    """These limits are so low that splits in lockstep do not fill the object store.

    Attributes:
        reply: The bytes of a split's own rows in one reply.
        fetch: The bytes of the whole blocks that hold those rows, if splits share blocks.
        lead: How far locality may put a shard ahead. Stored blocks cost nothing to hold.
        losable: Whether Ray may have to rebuild blocks that a node has lost.
        has_network: Whether a block may have to travel to another node.
    """

    reply: int
    fetch: float
    lead: float
    losable: bool = False
    has_network: bool = False

    @classmethod
    def of(
        cls, options: SplitOptions, store_bytes: float, stored: bool, nodes: int = 1
    ) -> "Budget":
        share = store_bytes / options.n
        # Interleaved splits go through one stream, and lag is measured in its bytes.
        lag = (options.max_lag_bytes or math.inf) / (options.n if options.interleave else 1)
        # With more interleaved ranks, replies are larger, so the rate of requests stays level.
        usual = _REPLY_BYTES * (ceil_div(options.n, 16) if options.interleave else 1)
        reply = max(1, int(min(usual, share / 32, lag / 4)))
        fetch = store_bytes / nodes / 32
        lead = math.inf if stored else share / 4
        return cls(reply, fetch, lead, losable=nodes > 1 or not stored, has_network=nodes > 1)
