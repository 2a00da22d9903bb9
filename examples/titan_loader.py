"""A data loader for torchtitan 0.4. In a job's config, set

dataloader = SplitDataLoader.Config(dataset_path="tokens/", tokens_per_step=2**21)

with the `num_tokens_per_train_step` of its `training`. Rank 0 must have called `ray.init`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import torch
import torch.distributed as dist
from torch.nn.functional import pad
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch

from ray_equal_split import pack, read_corpus
from ray_equal_split.torch import PackedCollator, distributed_split


class SplitDataLoader(BaseDataLoader):
    """Stored tokens, packed and without end. Its checkpoints load on any mesh."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        dataset_path: str
        tokens_per_step: int

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **_: Any,
    ) -> None:
        if config.num_mtp_layers or config.max_num_documents:
            raise ValueError("this loader supports neither num_mtp_layers nor max_num_documents")
        self._rows, rest = divmod(num_tokens_per_microbatch, max_context_length)
        if rest:
            raise ValueError("a microbatch must be a whole number of packs of max_context_length")
        global_batch = config.tokens_per_step // max_context_length
        self._rows_per_step = global_batch // dp_world_size

        places = [None] * dist.get_world_size()
        dist.all_gather_object(places, dp_rank)
        replicas = [[n for n, own in enumerate(places) if own == dp] for dp in range(dp_world_size)]
        packs = None
        if dist.get_rank() == 0:
            packs = pack(read_corpus(config.dataset_path), max_context_length, overlong="split")
        self._split = distributed_split(packs, global_batch=global_batch, replicas=replicas)
        self._collator = PackedCollator(
            flatten=True, pad_to=num_tokens_per_microbatch, max_positions=max_context_length
        )

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        while True:
            for step in self._split.iter_batches(batch_size=None, batch_format="pyarrow"):
                # torchtitan takes the same number of microbatches in every step. An epoch's last
                # step is short, so some of its microbatches hold nothing but padding.
                real = step.filter(~step["repeat"].to_numpy()).replace_schema_metadata()
                for first in range(0, self._rows_per_step, self._rows):
                    yield self._microbatch(real[first : first + self._rows])

    def _microbatch(self, packs: pa.Table) -> TokenizedTrainingMicrobatch:
        batch = self._collator(packs)
        labels = pad(batch["labels"][0, 1:], (0, 1), value=-100)  # torchtitan does not shift them.
        tokens = sum(map(sum, packs["seq_lengths"].to_pylist()))
        return TokenizedTrainingMicrobatch(
            input=batch["input_ids"][0],
            labels=labels,
            positions=batch["position_ids"][0],
            padding_mask=torch.arange(len(labels)) >= tokens,
            loss_token_counts=(labels != -100).sum(),
            routing_token_counts=torch.tensor([tokens]),
        )

    def state_dict(self) -> dict[str, Any]:
        return self._split.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._split.load_state_dict(state)

    def close(self) -> None:
        self._split.close()
