"""The dataset as the coordinator sees it: what all of its epochs share."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from ray.data import Dataset

from ... import _ray
from ..._ray import Block
from ..._seekable import Seekable
from ..dealing import Position
from ..errors import StateError
from ..options import SplitOptions
from ..resume import Files, Seek, State, check_before_run, identify_files
from .queues import MOST_SPANS, Budget
from .threads import in_thread

logger = logging.getLogger("ray_equal_split")


class Source:
    def __init__(self, ds: Dataset, options: SplitOptions) -> None:
        self.ds, self.options = ds, options
        self.layout = options.layout
        self.total = _ray.known_rows(ds)
        self.stored = _ray.stored_blocks(ds)
        if self.stored:
            self.stored = self.locate(self.stored)
        self.seekable = _ray.seekable_stream(ds)  # A loaded state replaces it.
        self.block_dependent_stage = _ray.block_dependent_stage(ds)
        self.store_bytes = ray.cluster_resources().get("object_store_memory", float("inf"))
        self.budget = Budget.of(
            options, self.store_bytes, self.stored is not None, len(ray.nodes())
        )
        schema = ds.schema(fetch_if_missing=False)
        self.schema = None if schema is None else schema.base_schema
        self.stats: Callable[[], str] = ds.stats  # Of the latest run.
        self.running: set[_ray.Execution] = set()
        self._files: asyncio.Future[Files | None] | None = None

    @property
    def needs_count(self) -> bool:
        return self.options.epoch_rows == "count" and not self.layout.counted

    def set_count(self, rows: int | None) -> None:
        self.layout = replace(self.layout, epoch_rows=rows, counted=True)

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
        shards = 1 if self.layout.interleave else self.layout.shards
        return nbytes >= shards * self.budget.reply or blocks >= shards * MOST_SPANS

    def from_chunk(self, chunk: int, block: int = 0) -> Dataset:
        return _ray.seek(self.ds, self.seekable, chunk, block) if self.seekable else self.ds

    def files(self) -> "asyncio.Future[Files | None]":
        """The files' identity. The first call starts to find it, and later ones share that."""
        if self._files is None:
            self._files = in_thread(self._identify_files)
        return asyncio.shield(self._files)

    def _identify_files(self) -> Files | None:
        try:
            known = [mark for stream in _ray.streams_in(self.ds) for mark in stream.file_hashes()]
            return identify_files(_ray.input_files(self.ds), known)
        except (OSError, NotImplementedError) as error:  # Such as a server that cannot seek.
            logger.warning("A resume will not check the dataset's files: %s", error)
            return None

    async def state_before(self, epoch: int) -> State:
        start = Position(self.layout)
        if self.seekable:
            return State(epoch, start, seek=Seek(0, 0, 0, 0, "", self.seekable.describe(epoch, 0)))
        return State(epoch, start, total=self.total, files=await self.files())

    async def adopt(self, state: State, check: bool, remix: bool) -> tuple[State, Seekable | None]:
        """`state` as this job goes on from it, and the seekable stream that it then reads."""
        saved, seek = state.position.layout, state.seek
        if state.position.frontier and saved.interleave != self.options.interleave:
            raise StateError(
                f"the state was saved mid-epoch with interleave={saved.interleave}, and this job "
                f"has interleave={self.options.interleave}; use the saved value"
            )
        if seek:
            unchecked: dict[str, Any] = {} if check else {"lengths": None, "first_block": None}
            seek = seek.with_chunks(chunk._replace(**unchecked) for chunk in seek.begun_chunks)
        if not check:
            seek = seek and seek._replace(summary="")
            state = replace(state, fingerprint="", total=None, files=None, seek=seek)
        stream = _ray.seekable_stream(self.ds)
        if not (seek and stream):
            if remix or (seek and (check or state.position.frontier)):
                raise StateError(
                    f"{'this job does not read' if seek else 'the state does not come from'} a "
                    "corpus with no other Ray stage behind it, which "
                    f"{'remix=True' if remix else 'this state'} needs; use the saved job's stages"
                )
            # A corpus hashes its files in another way than we do for Ray's readers.
            files = await self.files() if state.files and not stream else None
            check_before_run(state, self.total, files)
            return replace(state, seek=None), stream
        resume = functools.partial(
            stream.resumed, seek.stream, state.epoch, seek.begun, remix=remix, check=check
        )
        try:
            resumed = await in_thread(resume)
        except ValueError as error:
            raise StateError(f"the stream differs from the saved one: {error}") from None
        if resumed.gave_up:  # The rows so far stay counted, and the next chunk follows them.
            rows, begun = state.position.stream_rows, seek.begun
            seek = Seek(begun, 0, rows, begun, "", resumed.describe(state.epoch, begun))
            position = Position(saved, earlier=rows, frontier=rows)
            return replace(state, position=position, seek=seek), resumed
        described = seek._replace(stream=resumed.describe(state.epoch, seek.chunk))
        chunks = seek.begun_chunks
        return replace(state, seek=described.with_chunks(chunks) if chunks else described), resumed
