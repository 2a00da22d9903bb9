"""Files to packed batches beside Zephon, with one consumer on the same cores.

Both shuffle, and pack whole sequences into rows of 8,192 tokens. Our speed is over a whole
epoch, from the call of `read_corpus`, and a resume is timed from that call too.

Zephon is tried with each of its
runners, with and without its cache of decoded row groups, and its fastest setting is the one shown.
A run of Zephon's stops after `LIMIT_S` seconds, and its speed counts from its first batch on.
"""

import itertools
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
from local_ray import local_ray

from release_tests import lengths as length_sets
from release_tests.bench_corpus import MAX_LENGTH, PACKS_IN_A_BATCH, write_files
from release_tests.report import Table, show

TRIAL_S, LIMIT_S = 8, 20  # A run must stop before the data ends, or there is nothing to resume.


def zephon_pipeline(folder: Path, runner: str | None, cache: str | None, fetch: int | None) -> Any:
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    source = StaticMixtureWorkSource(
        [Dataset.from_path("train", str(folder))],
        MixtureSpec({"train": 1.0}),
        shuffle_within_shard=bool(cache),  # Without the cache, that reads a row group for each row.
    )
    io_options = {"parquet": {"rg_cache": {"root": cache}}} if cache else {}
    return (
        Pipeline(source)
        .fetch(max_batch=fetch)
        .pack_flat(MAX_LENGTH, num_bins=8, tokens_field="input_ids", pad_token_id=0)
        .batch(PACKS_IN_A_BATCH)
        .options(runner=runner, io_options=io_options, shutdown_mode="hard")
    )


def zephon_run(pipeline: Any, seconds: float) -> tuple[float, Any]:
    """Tokens a second from the first batch on, and a checkpoint from the end."""
    tokens, began = 0, None
    for batch in pipeline:
        if began is None:
            began = time.perf_counter()
            continue
        tokens += sum(MAX_LENGTH - (record.meta.padding_length or 0) for record in batch.records)
        if time.perf_counter() - began > seconds:
            break
    return tokens / (time.perf_counter() - began), pipeline.checkpoint()


def zephon(folder: Path, temporary: str) -> list[list[str]]:
    tuned = itertools.product(("threads", "inline", "process"), (None, temporary), (4096,))
    settings = [(None, None, None), *tuned]
    speeds = [zephon_run(zephon_pipeline(folder, *s), TRIAL_S)[0] for s in settings]
    print({setting: round(speed) for setting, speed in zip(settings, speeds, strict=True)})
    runner, cache, fetch = best = settings[speeds.index(max(speeds))]
    names = (
        "its defaults",
        f"`runner={runner!r}`, fetches of {fetch}, {'a' if cache else 'no'} cache",
    )
    rows = []
    for name, setting in zip(names, (settings[0], best), strict=True):
        speed, checkpoint = zephon_run(zephon_pipeline(folder, *setting), LIMIT_S)
        began = time.perf_counter()
        (pipeline := zephon_pipeline(folder, *setting)).restore(checkpoint)
        next(iter(pipeline))
        rows.append([f"Zephon, {name}", speed, time.perf_counter() - began])
    return rows


def ours(folder: Path) -> list[Any]:
    from ray_equal_split import pack, read_corpus, streaming_split

    def batches(state: Any = None) -> tuple[Any, Any]:
        (split,) = streaming_split(pack(read_corpus(folder), MAX_LENGTH), 1, deterministic=True)
        if state:
            split.load_state_dict(state)
        return split, split.iter_batches(batch_size=PACKS_IN_A_BATCH, batch_format="pyarrow")

    with local_ray(num_cpus=os.cpu_count(), log_to_driver=False):
        for _ in ("warm-up", "measured"):
            tokens, began = 0, time.perf_counter()
            split, loop = batches()
            for step, batch in enumerate(loop):
                tokens += pc.sum(pc.list_value_length(batch["input_ids"])).as_py()
                if step == 2000:
                    state = split.state_dict()
            speed = tokens / (time.perf_counter() - began)
        began = time.perf_counter()
        next(iter(batches(state)[1]))
        return ["`pack(read_corpus(...))`", speed, time.perf_counter() - began]


def run(lengths: Path | None = None) -> list[Table]:
    with tempfile.TemporaryDirectory() as temporary:
        write_files(folder := Path(temporary, "files"), lengths, group=2000)
        results = [ours(folder), *zephon(folder, f"{temporary}/cache")]
    table = Table(
        "zephon", ["loader", "tokens a second", "ours is", "first batch after a resume"], []
    )
    for name, speed, resume in results:
        ratio = f"{results[0][1] / speed:.1f} x"
        table.rows.append([name, f"{speed / 1e6:.1f} M", ratio, f"{resume:.1f} s"])
    return [table]


if __name__ == "__main__":
    show(run(length_sets.folder_from_environment()))
