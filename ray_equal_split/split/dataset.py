"""The dataset as the coordinator sees it: what all of its epochs share."""

from collections.abc import Callable
from dataclasses import replace

import ray
from ray.data import Dataset

from .. import _ray
from .._common.totals import balance_of
from .._ray import Block
from .budget import MOST_SPANS, Budget
from .options import SplitOptions


class SplitDataset:
    """A Dataset, the options with which it is split, and what is known of it without a run.

    Attributes:
        name: What labels its metrics.
        balance: The rows in each run of like cost. If that is more than 1, it is interleaved.
        total: Its row count, if its plan tells.
        stored: Its blocks, if it needs no executor.
        schema: That of its blocks. The first run fills it in if the plan does not tell.
        stats: Describes the latest run.
        running: The executions that must be stopped when the coordinator ends.
    """

    def __init__(self, ds: Dataset, options: SplitOptions) -> None:
        self.ds, self.options = ds, options
        self.name = ds.name or "dataset"
        self.balance = balance_of(ds.context)
        self.total = _ray.known_rows(ds)
        self.find_stored_blocks()
        self.store_bytes = ray.cluster_resources().get("object_store_memory", float("inf"))
        self.budget = Budget.of(
            options, self.store_bytes, self.stored is not None, len(ray.nodes())
        )
        schema = ds.schema(fetch_if_missing=False)
        self.schema = None if schema is None else schema.base_schema
        self.stats: Callable[[], str] = ds.stats
        self.running: set[_ray.Execution] = set()

    def find_stored_blocks(self) -> None:
        stored = _ray.stored_blocks(self.ds)
        self.stored = None if stored is None else self.locate(stored)

    def locate(self, blocks: list[Block]) -> list[Block]:
        """The blocks with their nodes, if the splits have locality hints."""
        nodes = _ray.nodes_of(blocks) if self.options.nodes and blocks else None
        return [replace(block, node=nodes.get(block.ref)) for block in blocks] if nodes else blocks

    def enough(self, blocks: int, nbytes: int) -> bool:
        """Whether one pull has a full reply for every shard."""
        shards = self.options.layout.shards
        return nbytes >= shards * self.budget.reply or blocks >= shards * MOST_SPANS
