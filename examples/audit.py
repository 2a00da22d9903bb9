"""Proof that a job trained on every sequence once per epoch, whatever the framework did."""

from collections import Counter, defaultdict
from typing import Any

import ray
import torch

from ray_equal_split.torch import segment_ids


@ray.remote(num_cpus=0)
class TrainingLog:
    """Every batch of each rank, as a list of sequences. It outlives a restart of the workers."""

    def __init__(self) -> None:
        self.ranks: dict[int, list[list[bytes]]] = defaultdict(list)
        self.restarts: set[int] = set()  # After how many batches.

    def begin(self, rank: int) -> None:
        if self.ranks[rank]:
            self.restarts.add(len(self.ranks[rank]))

    def add(self, rank: int, batch: list[bytes]) -> None:
        self.ranks[rank].append(batch)

    def read(self) -> tuple[dict[int, list[list[bytes]]], set[int]]:
        return self.ranks, self.restarts


def watch(model: torch.nn.Module, log: Any) -> None:
    """Record the scored sequences of each batch that `model` trains on."""
    rank = ray.train.get_context().get_world_rank()
    ray.get(log.begin.remote(rank))

    def record(module: torch.nn.Module, args: Any, batch: dict[str, Any]) -> None:
        if module.training and torch.is_grad_enabled():  # The model's check needs no gradient.
            segments = segment_ids(batch["position_ids"])
            rows = zip(batch["input_ids"], batch["labels"], segments, strict=True)
            sequences = [
                bytes(tokens[ids == segment].tolist())
                for tokens, labels, ids in rows
                for segment in ids[labels != -100].unique()
            ]
            ray.get(log.add.remote(rank, sequences))

    model.register_forward_pre_hook(record, with_kwargs=True)


def check(log: Any, sequences: list[bytes], epochs: int, batches: int) -> None:
    """Exit with an error unless each rank took `batches` an epoch, and they held each sequence."""
    ranks, restarts = ray.get(log.read.remote())
    for epoch, done in (divmod(count, batches) for count in sorted(restarts)):
        print(f"the workers restarted in epoch {epoch}, after {done} of {batches} batches")
    if (counts := [len(seen) for seen in ranks.values()]) != [epochs * batches] * len(ranks):
        raise SystemExit(f"the ranks took {counts} batches, not {epochs * batches} each")
    for epoch in range(epochs):
        found: Counter[bytes] = Counter()
        for seen in ranks.values():
            for batch in seen[epoch * batches : (epoch + 1) * batches]:
                found.update(batch)
        missed, extra = Counter(sequences) - found, found - Counter(sequences)
        if missed or extra:
            raise SystemExit(f"epoch {epoch}: {missed.total()} missed, {extra.total()} repeated")
        print(f"epoch {epoch}: {len(ranks)} ranks trained on {found.total()} sequences, each once")
