"""Small datasets and probes that the splitter's tests share."""

import itertools
import json
import logging
import time
from logging.handlers import BufferingHandler

import pyarrow as pa
import ray

from ray_equal_split import streaming_split

CPUS = 4  # Of the tests' cluster. Each is one more worker that must import everything.
SKEWED = [1, 0, 500, 3, 0, 97, 2, 400]  # 1,003 rows


def blocks_of(sizes, kind=pa.table):
    """A materialized dataset with these block sizes, whose `id` column counts from 0."""
    edges = list(itertools.accumulate(sizes, initial=0))
    ids = (pa.array(range(a, b), pa.int64()).to_numpy() for a, b in itertools.pairwise(edges))
    return ray.data.from_blocks([kind({"id": block}) for block in ids])


def streamed(sizes):
    """The same blocks, from a running pipeline."""
    edges = list(itertools.accumulate(sizes, initial=0))

    def make(batch):
        (block,) = batch["id"]
        return pa.table({"id": pa.array(range(edges[block], edges[block + 1]), pa.int64())})

    return numbered(len(sizes)).map_batches(make, batch_size=None)


def numbered(blocks):
    """One row in each block."""
    return ray.data.range(blocks, override_num_blocks=blocks)


def batches(split, batch_size=64, **how):
    return [batch["id"].tolist() for batch in split.iter_batches(batch_size=batch_size, **how)]


def ids(split, **how):
    return flat(batches(split, **how))


def flat(lists):
    return [item for items in lists for item in items]


def distinct(lists):
    """How many rows there are. None may come twice."""
    rows = flat(lists)
    assert len(set(rows)) == len(rows)
    return len(rows)


def splits_of(ds, n, state=None, **options):
    splits = streaming_split(ds, n, deterministic=True, **options)
    if state:
        load(splits, state)
    return splits


def load(splits, state, **how):
    for split in splits:
        split.load_state_dict(json.loads(json.dumps(state)), **how)


def record(splits, batch_size, **how):
    """One epoch in lockstep: each split's batches, and the state before it and after each step."""
    states, steps = [splits[0].state_dict()], []
    loops = [s.iter_batches(batch_size=batch_size, batch_format="pyarrow", **how) for s in splits]
    for step in zip(*loops, strict=True):
        steps.append([batch.to_pylist() for batch in step])
        states.append(splits[0].state_dict())
        assert splits[-1].state_dict() == states[-1]
    return steps, states


def eventually(condition, seconds=60):
    """Wait for something that Ray does in the background and offers no event for."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "still not true"
        time.sleep(0.05)
    return found


def coordinator_of(split):
    return split._link.coordinator


def in_coordinator(split, function):
    return ray.get(coordinator_of(split).__ray_call__.remote(lambda _: function()))


def keep_log(split):
    """From now on, `logged` has what the package logs in the coordinator's process."""

    def install():
        logging.getLogger("ray_equal_split").handlers = [BufferingHandler(1000)]

    in_coordinator(split, install)


def logged(split):
    def read():
        return [r.getMessage() for r in logging.getLogger("ray_equal_split").handlers[0].buffer]

    return "\n".join(in_coordinator(split, read))


def live_actors(name):
    from ray._private.state import actors

    live = (actor for actor in actors().values() if actor["State"] != "DEAD")
    return {actor["ActorID"] for actor in live if actor["ActorClassName"].startswith(name)}


def store_stats():
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    state = get_state_from_address(ray.get_runtime_context().gcs_address)
    return get_memory_info_reply(state).store_stats
