"""The parts that need PyTorch. Nothing else in the package imports it."""

from .collator import PackedCollator
from .distributed import distributed_split
from .isolation import check_isolation
from .loader import data_loader
from .masks import flex_block_mask, sdpa_mask, segment_ids
from .scores import scored_tokens, sequence_logprobs
from .sharding import shard_batch
from .steps import Steps
from .validation import validation_loss
from .weighting import optimizer_steps

__all__ = [
    "PackedCollator",
    "Steps",
    "check_isolation",
    "data_loader",
    "distributed_split",
    "flex_block_mask",
    "optimizer_steps",
    "scored_tokens",
    "sdpa_mask",
    "segment_ids",
    "sequence_logprobs",
    "shard_batch",
    "validation_loss",
]
