"""The driver's side of the three framework examples: the same data, model and checks for each."""

import itertools
import math
import sys
from collections.abc import Callable
from typing import Any

import audit
import pyarrow as pa
import ray
import torch
from corpus import stdlib_functions
from launch import cluster_arguments, fit
from local_ray import local_ray
from ray.data import RandomSeedConfig
from transformers import LlamaConfig, LlamaForCausalLM

from ray_equal_split import EqualSplitConfig, pack

WORKERS, EPOCHS, BATCH_SIZE, GRAD_ACCUM, MAX_LENGTH = 2, 2, 2, 2, 256

for module in (audit, sys.modules[__name__]):  # Other machines do not have this folder.
    ray.cloudpickle.register_pickle_by_value(module)


def tiny_llama(log: Any) -> torch.nn.Module:
    torch.manual_seed(0)
    sizes = LlamaConfig(
        vocab_size=256,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = LlamaForCausalLM(sizes)
    audit.watch(model, log)
    return model


def run(train: Callable[[dict[str, Any]], dict[str, int]], max_failures: int = 0) -> None:
    """`train` runs on each worker. It returns the steps "scheduled" and "taken"."""
    args = cluster_arguments()
    sequences = [text.encode()[:MAX_LENGTH] for text in itertools.islice(stdlib_functions(), 100)]

    with local_ray(args.address, log_to_driver=False):
        ds = ray.data.from_arrow(pa.table({"input_ids": [list(ids) for ids in sequences]}))
        # Shuffled after packing, since the audit wants every epoch to have the very same packs.
        packs = pack(ds, MAX_LENGTH).random_shuffle(
            seed=RandomSeedConfig(0, reseed_after_execution=True)
        )
        log = audit.TrainingLog.remote()  # type: ignore[attr-defined]
        steps = fit(
            train,
            WORKERS,
            storage=args.storage,
            max_failures=max_failures,
            train_loop_config={"log": log},
            datasets={"train": packs},
            dataset_config=EqualSplitConfig(global_batch=WORKERS * BATCH_SIZE * GRAD_ACCUM),
        )
        audit.check(log, sequences, EPOCHS, math.ceil(packs.count() / WORKERS / BATCH_SIZE))

    print("steps:", ", ".join(f"{count} {name}" for name, count in steps.items()))
    if len(set(steps.values())) > 1:
        sys.exit("the step counts differ")
