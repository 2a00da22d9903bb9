"""The dataset as the coordinator sees it: what all of its epochs share."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

import ray
from ray.data import Dataset

from .. import _ray
from .._ray import Block
from .options import SplitOptions
from .queues import MOST_SPANS, Budget


class Source:
    def __init__(self, ds: Dataset, options: SplitOptions) -> None:
        self.ds, self.options = ds, options
        self.total = _ray.known_rows(ds)
        self.stored = _ray.stored_blocks(ds)
        if self.stored:
            self.stored = self.locate(self.stored)
        self.store_bytes = ray.cluster_resources().get("object_store_memory", float("inf"))
        self.budget = Budget.of(options, self.store_bytes, self.stored is not None)
        schema = ds.schema(fetch_if_missing=False)
        self.schema = None if schema is None else schema.base_schema
        self.stats: Callable[[], str] = ds.stats  # Of the latest run.
        self.running: set[_ray.Execution] = set()

    def locate(self, blocks: list[Block]) -> list[Block]:
        """Add each block's node. It is only a hint, not worth a long wait or an error."""
        if self.options.nodes and blocks:
            with contextlib.suppress(ray.exceptions.RayError):
                found = ray.experimental.get_object_locations([b.ref for b in blocks], 5000)
                nodes = {ref: place["node_ids"] for ref, place in found.items()}
                return [replace(b, node=next(iter(nodes.get(b.ref, ())), None)) for b in blocks]
        return blocks

    def enough(self, blocks: int, nbytes: int) -> bool:
        """Whether one pull has a full reply for every shard."""
        shards = self.options.n // self.options.replicas
        return nbytes >= shards * self.budget.reply or blocks >= shards * MOST_SPANS
