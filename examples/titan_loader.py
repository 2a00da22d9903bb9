"""A data loader for torchtitan 0.3. In a job's config, set

dataloader = SplitDataLoader.Config(dataset_path="tokens/", global_batch=512)

with the `global_batch_size` of its `training`. Rank 0 must have called `ray.init`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import pad
from torchtitan.components.dataloader import BaseDataLoader

from ray_equal_split import pack, read_corpus
from ray_equal_split.torch import PackedCollator, data_loader, distributed_split


class SplitDataLoader(BaseDataLoader):
    """Stored tokens, packed and without end. Its checkpoints load on any mesh."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        global_batch: int = 8

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        seq_len: int,
        local_batch_size: int,
        **_: Any,
    ) -> None:
        places = [None] * dist.get_world_size()
        dist.all_gather_object(places, dp_rank)
        replicas = [[n for n, own in enumerate(places) if own == dp] for dp in range(dp_world_size)]
        packs = None
        if dist.get_rank() == 0:
            packs = pack(read_corpus(config.dataset_path), seq_len, overlong="split")
        split = distributed_split(packs, global_batch=config.global_batch, replicas=replicas)
        collator = PackedCollator(pad_to=seq_len)
        self._loader = data_loader(split, local_batch_size, collate_fn=collator)

    def __iter__(self) -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
        while True:
            for batch in self._loader:
                inputs = {"input": batch["input_ids"], "positions": batch["position_ids"]}
                yield inputs, pad(batch["labels"][:, 1:], (0, 1), value=-100)  # It shifts none.

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loader.load_state_dict(state)
