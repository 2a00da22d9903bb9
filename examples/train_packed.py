"""Pack real text, split it equally, and train a small causal transformer on it with Ray Train.

With no arguments it reads the functions of Python's standard library, as bytes.
"""

import argparse
import itertools
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import ray
import ray.train.torch
import tiny_lm
import torch
import torch.distributed as dist
from corpus import stdlib_functions
from launch import fit
from local_ray import local_ray
from ray.util.queue import Queue
from torch.nn.functional import cross_entropy

from ray_equal_split import EqualSplitConfig, estimate, pack, read_corpus
from ray_equal_split.text import tokenize
from ray_equal_split.torch import PackedCollator, Steps

ray.cloudpickle.register_pickle_by_value(tiny_lm)  # Other machines do not have this folder.

Batch = dict[str, torch.Tensor]


def loss_of(model: torch.nn.Module, batch: Batch) -> torch.Tensor:
    """The batch's share of the mean loss over the scored tokens of its step."""
    logits = model(batch["input_ids"], batch.get("position_ids"))[:, :-1].flatten(0, 1)
    summed = cross_entropy(logits, batch["labels"][:, 1:].flatten(), reduction="sum")
    return summed / batch["num_items_in_batch"]


def run_epoch(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, steps: Iterable[Any]
) -> list[dict[str, Any]]:
    """Train on `steps`. Returns what each rank did."""
    losses, rows, tokens, busy = [], 0, 0, 0.0
    began = time.perf_counter()
    for step in steps:
        arrived = time.perf_counter()
        for batch in step:
            step.track(loss_of(model, batch)).backward()
            rows += len(batch["input_ids"])
        optimizer.step()
        optimizer.zero_grad()
        losses.append(step.loss)
        tokens += step.tokens
        busy += time.perf_counter() - arrived
    seconds = time.perf_counter() - began
    mine = {"losses": losses, "rows": rows, "tokens": tokens, "seconds": seconds}
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, mine | {"waited": seconds - busy})
    return ranks


def make_model(vocab_size: int, max_length: int) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = ray.train.torch.prepare_model(tiny_lm.TinyLM(vocab_size, max_length))
    return model, torch.optim.AdamW(model.parameters(), lr=3e-3)


def train(config: dict[str, Any]) -> None:
    """Runs on each worker."""
    model, optimizer = make_model(config["vocab_size"], config["max_length"])
    split = ray.train.get_dataset_shard("train")
    collator = PackedCollator(plain_scalars=True)
    for epoch in range(config["epochs"]):
        steps = Steps(split, model, config["batch_size"], epochs=epoch + 1, collate_fn=collator)
        ranks = run_epoch(model, optimizer, steps)
        if dist.get_rank() == 0:
            config["messages"].put(describe_epoch(epoch, ranks))


def describe_packing(ds: ray.data.Dataset, max_length: int, overlong: str) -> str:
    plan = estimate(ds, max_length, overlong=overlong)
    unpacked = 1 - plan.tokens / (plan.sequences * max_length)
    return (
        f"{ds.count():,} documents ({plan.empty:,} empty, {plan.overlong:,} cut), "
        f"{plan.tokens:,} tokens, rows of {max_length:,}\n"
        f"without packing: {plan.sequences:,} rows, {unpacked:.1%} padding\n"
        f"with packing:    {plan.packs:,} rows, {1 - plan.efficiency:.1%} padding"
    )


def describe_epoch(epoch: int, ranks: list[dict[str, Any]]) -> str:
    losses = ranks[0]["losses"]
    speed = ranks[0]["tokens"] / max(rank["seconds"] for rank in ranks)
    lines = [] if epoch else [f"loss before training: {losses[0]:.3f}"]
    lines.append(f"epoch {epoch}: mean loss {sum(losses) / len(losses):.3f}, {speed:,.0f} tokens/s")
    lines += [
        f"  rank {number}: {rank['rows']:,} rows, {len(rank['losses']):,} steps, "
        f"waited {rank['waited']:.1f} s for data"
        for number, rank in enumerate(ranks)
    ]
    return "\n".join(lines)


def print_all(messages: Queue) -> None:
    for message in iter(messages.get, None):
        print(message, flush=True)


def load(args: argparse.Namespace) -> pa.Table:
    """The tokens to train on, with labels if not all are scored."""
    if args.data:
        rows = read_corpus(args.data, shuffle=False)
    else:
        texts = list(itertools.islice(stdlib_functions(), args.documents or 600))
        if not args.tokenizer:
            return pa.table({"input_ids": [list(text.encode()) for text in texts]})
        rows = ray.data.from_arrow(pa.table({"text": texts}))
    from byte_tokenizer import byte_tokenizer  # Only this needs Transformers.

    tokenizer = args.tokenizer or byte_tokenizer()
    tokens = tokenize(rows, tokenizer, column=args.column, train_on="chosen")
    tokens = tokens.limit(args.documents) if args.documents else tokens
    return pa.concat_tables(tokens.iter_batches(batch_format="pyarrow"))


def parse_args() -> argparse.Namespace:
    def count(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", help="a Parquet, JSON, CSV or Arrow file, or a folder of them")
    add("--column", help="of text or examples (default: found from the names)")
    add("--tokenizer", help="a Hugging Face name or folder (default: UTF-8 bytes)")
    add("--address", help="of a running Ray cluster (default: start one on this machine)")
    add("--documents", type=count, help="read at most this many (default: 600, or all of --data)")
    add("--workers", type=count, default=2, help="default: %(default)s")
    add("--epochs", type=count, default=2, help="default: %(default)s")
    add("--max-length", type=count, default=512, help="tokens in a pack (default: %(default)s)")
    add("--batch-size", type=count, default=4, help="most packs at a time (default: %(default)s)")
    add("--global-batch", type=count, default=8, help="packs in a step (default: %(default)s)")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    with local_ray(args.address, log_to_driver=False):
        try:
            table = load(args)
        except ValueError as error:
            sys.exit(f"error: {' '.join(str(error).split())}")
        vocab_size = 1 + pc.max(pc.list_flatten(table["input_ids"])).as_py()
        ds, overlong = ray.data.from_arrow(table), "split"
        print(describe_packing(ds, args.max_length, overlong), flush=True)
        messages = Queue(actor_options={"num_cpus": 0})
        printer = threading.Thread(target=print_all, args=(messages,), daemon=True)
        printer.start()
        try:
            fit(
                train,
                args.workers,
                train_loop_config=vars(args) | {"vocab_size": vocab_size, "messages": messages},
                datasets={"train": pack(ds, args.max_length, overlong=overlong)},
                dataset_config=EqualSplitConfig(global_batch=args.global_batch),
            )
        finally:
            messages.put(None)
            printer.join()


if __name__ == "__main__":
    main()
