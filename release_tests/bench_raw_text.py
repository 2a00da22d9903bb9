"""From raw text to packed batches on two ranks, beside LitData and beside Transformers alone.

Every run has its own cluster, with the machine's CPUs. Ray Data first runs a trivial job on it,
which starts Ray's own actors and workers; one path shows the cost of that too. The ranks are actors
that have done their imports. Every option has its default, but for splitting long documents. The
paths take turns, and Transformers does a share of its files in each round.
"""

import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from local_ray import local_ray

from release_tests import texts
from release_tests.report import Table, show

NBYTES, FILES, MAX_LENGTH, BATCH, N, RUNS, WARM_EPOCHS = 250_000_000, 16, 2048, 8, 2, 4, 2
MODEL_S = 15
OURS = "ray_equal_split.split.consumer.iterator"  # Each rank has imported its loader beforehand.
LITDATA = "LitData 0.2.78 with `fastokens`, on its own shards"
NEW = "Parquet, on a cluster that has run nothing yet"


class Times(NamedTuple):
    first_s: float  # From the first call until every rank has a batch.
    epoch_s: float  # From that call too.
    warm_s: float  # A later epoch.


def write_files(folder: Path, tokenizer: Any) -> int:
    """The same documents in each format, and as tokens. Returns the count of those."""
    from litdata.streaming import Cache

    from ray_equal_split.text import ExampleTokenizer

    for name in ("parquet", "jsonl", "zstd", "tokens", "litdata"):
        (folder / name).mkdir()
    source, examples = texts.pieces(2000), ExampleTokenizer(tokenizer)
    shards, rows, tokens = Cache(str(folder / "litdata"), chunk_bytes="16MB"), 0, 0
    for number in range(FILES):
        documents = texts.take_bytes(source, NBYTES // FILES)
        table = pa.table({"text": documents})
        ids = examples(table).select(["input_ids"])
        pq.write_table(table, folder / f"parquet/{number:02}.parquet", row_group_size=1000)
        pq.write_table(ids, folder / f"tokens/{number:02}.parquet", row_group_size=1000)
        lines = "".join(json.dumps({"text": text}) + "\n" for text in documents).encode()
        for name in (f"jsonl/{number:02}.jsonl", f"zstd/{number:02}.jsonl.zst"):
            with pa.output_stream(folder / name) as file:
                file.write(lines)
        for text in documents:
            shards[rows], rows = {"text": text}, rows + 1
        tokens += len(pc.list_flatten(ids["input_ids"]))
    shards.done()
    shards.merge()
    return tokens


class Rank:
    def load(self, module: str) -> None:
        __import__(module)

    def take_split(self, split: Any) -> None:
        def epoch(number: int) -> Iterator[int]:
            for batch in split.iter_batches(batch_size=BATCH, batch_format="pyarrow"):
                yield len(batch["input_ids"].combine_chunks().flatten())

        self._epoch, self._split = epoch, split

    def state_after(self, batches: int) -> Any:
        for _ in islice(self._epoch(0), batches):
            pass
        return self._split.state_dict()

    def wait_after_model(self, before: Any, after: Any) -> float:
        """For the first batch. A state is loaded `before` the model, `after` it, or not at all."""
        if before:
            self._split.load_state_dict(before)
        time.sleep(MODEL_S)
        began = time.time()
        if after:
            self._split.load_state_dict(after)
        next(self._epoch(0))
        return time.time() - began

    def take_shards(self, folder: str, rank: int, described: str, end: int) -> None:
        import fastokens
        from litdata.pipeline import Pipeline

        source = Pipeline.from_path(folder, world_size=N, rank=rank)
        ids = source.tokenize(fastokens.Tokenizer.from_json_str(described), eos_token_id=end)
        batches = ids.pack(MAX_LENGTH).batch(BATCH)

        def epoch(number: int) -> Iterator[int]:
            batches.set_epoch(number)
            return (np.count_nonzero(batch["attention_mask"]) for batch in batches)

        self._epoch = epoch

    def read(self, number: int) -> tuple[float, float, int]:
        batches = self._epoch(number)
        tokens, first = next(batches), time.time()
        tokens += sum(batches)
        return first, time.time(), tokens

    def tokenize_only(self, tokenizer: Any, files: list[Path]) -> float:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        batches = [batch for file in files for batch in pq.read_table(file).to_batches(1000)]
        documents, began = [batch["text"].to_pylist() for batch in batches], time.time()
        for batch in documents:
            tokenizer(batch, return_attention_mask=False, verbose=False)
        return time.time() - began


def start_ours(folder: Path, tokenizer: Any, ranks: list[Any]) -> list[Any]:
    from ray_equal_split import pack, read_corpus, streaming_split
    from ray_equal_split.text import tokenize

    ds = tokenize(read_corpus(folder), tokenizer) if tokenizer else read_corpus(folder)
    splits = streaming_split(pack(ds, MAX_LENGTH, overlong="split"), N, deterministic=True)
    return [rank.take_split.remote(split) for rank, split in zip(ranks, splits, strict=True)]


def start_litdata(folder: Path, tokenizer: Any, ranks: list[Any]) -> list[Any]:
    described, end = tokenizer.backend_tokenizer.to_str(), tokenizer.eos_token_id
    return [rank.take_shards.remote(str(folder), n, described, end) for n, rank in enumerate(ranks)]


def new_ranks(module: str) -> list[Any]:
    import ray

    ranks = [ray.remote(num_cpus=0)(Rank).remote() for _ in range(N)]
    ray.get([rank.load.remote(module) for rank in ranks])
    return ranks


def timed(start: Callable[[list[Any]], list[Any]], module: str, tokens: int, new: bool) -> Times:
    import ray

    with local_ray(num_cpus=os.cpu_count(), log_to_driver=False):
        ranks, epochs = new_ranks(module), []
        if not new:
            ray.data.range(8).map(lambda row: time.sleep(0.5) or row).materialize()
        began = time.time()
        ray.get(start(ranks))
        for number in range(1 + WARM_EPOCHS):
            results = ray.get([rank.read.remote(number) for rank in ranks])
            firsts, ends, counts = zip(*results, strict=True)
            assert abs(sum(counts) / tokens - 1) < 0.001
            epochs.append((max(firsts) - began, max(ends) - began))
            began = time.time()
    return Times(*epochs[0], statistics.median(seconds for _, seconds in epochs[1:]))


def after_model(start: Callable[[list[Any]], list[Any]], tokens: int, warm_s: float) -> Table:
    import ray

    def on_new_cluster(work: Callable[[Any], Any]) -> list[Any]:
        with local_ray(num_cpus=os.cpu_count(), log_to_driver=False):
            ray.get(start(ranks := new_ranks(OURS)))
            return ray.get([work(rank) for rank in ranks])

    def wait(*states: Any) -> float:
        return max(on_new_cluster(lambda rank: rank.wait_after_model.remote(*states)))

    late = int(0.7 * tokens / (N * BATCH * MAX_LENGTH))
    state = on_new_cluster(lambda rank: rank.state_after.remote(late))[0]
    jobs = {
        "a fresh start": (None, None),
        "a resume that loads its state before the model": (state, None),
        "a resume that loads its state after the model": (None, state),
    }
    waits = np.median([[wait(*states) for states in jobs.values()] for _ in range(3)], axis=0)
    rows = [[job, f"{s:.2f} s", f"{s / warm_s:.2f}"] for job, s in zip(jobs, waits, strict=True)]
    return Table("raw-text-after-model", ["job", "first batch", "of a warm epoch"], rows)


def transformers_alone(files: list[Path], tokenizer: Any) -> float:
    import ray

    with local_ray(num_cpus=os.cpu_count(), log_to_driver=False):
        ranks = new_ranks("transformers")
        shares = [rank.tokenize_only.remote(tokenizer, files[n::N]) for n, rank in enumerate(ranks)]
        return statistics.mean(ray.get(shares))


def run(lengths: Path | None = None) -> list[Table]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(texts.MODEL)
    with tempfile.TemporaryDirectory() as temporary:
        tokens = write_files(folder := Path(temporary), tokenizer)
        starts = {
            "Parquet": partial(start_ours, folder / "parquet", tokenizer),
            "JSON Lines": partial(start_ours, folder / "jsonl", tokenizer),
            "JSON Lines with zstd": partial(start_ours, folder / "zstd", tokenizer),
            "the same tokens, stored in Parquet": partial(start_ours, folder / "tokens", None),
            NEW: partial(start_ours, folder / "parquet", tokenizer),
            LITDATA: partial(start_litdata, folder / "litdata", tokenizer),
        }
        runs: dict[str, list[Times]] = {name: [] for name in starts}
        files, alone = sorted((folder / "parquet").iterdir()), 0.0
        for turn in range(RUNS):
            for name, start in starts.items():
                module = "litdata.pipeline" if name == LITDATA else OURS
                runs[name].append(timed(start, module, tokens, new=name in (NEW, LITDATA)))
            alone += transformers_alone(files[turn::RUNS], tokenizer)
        warm_s = statistics.median(own.warm_s for own in runs[NEW])
        loaded = after_model(starts[NEW], tokens, warm_s)
    times = {n: Times(*map(statistics.median, zip(*r, strict=True))) for n, r in runs.items()}
    header = ["from", "first batch", "of Transformers'", "first epoch", "of Transformers'"]
    table = Table("raw-text", [*header, "a warm epoch", "of LitData's", "tokens a second"], [])
    for name, (first, epoch, warm) in times.items():
        cold = f"{first:.1f} s", f"{first / alone:.3f}", f"{epoch:.1f} s", f"{epoch / alone:.3f}"
        later = f"{warm:.2f} s", f"{warm / times[LITDATA].warm_s:.2f}"
        table.rows.append([name, *cold, *later, f"{tokens / warm / 1e6:.0f} M"])
    table.rows.append(["Transformers, only tokenizing", "", "", f"{alone:.1f} s", "1", "", "", ""])
    return [table, loaded]


if __name__ == "__main__":
    show(run())
