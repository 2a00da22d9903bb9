"""Plain DDP under `torchrun`, with no Ray Train:

torchrun --nproc-per-node 2 examples/train_torchrun.py
"""

import contextlib
import itertools
import os

import ray
import torch
import torch.distributed as dist
from corpus import stdlib_functions
from launch import cluster_arguments
from local_ray import local_ray
from tiny_lm import TinyLM
from train_packed import describe_epoch, run_epoch

from ray_equal_split import pack
from ray_equal_split.torch import PackedCollator, Steps, distributed_split

MAX_LENGTH, BATCH_SIZE = 256, 4


def packs() -> ray.data.Dataset:
    texts = itertools.islice(stdlib_functions(), 100)
    rows = [{"input_ids": list(text.encode()[:MAX_LENGTH])} for text in texts]
    return pack(ray.data.from_items(rows, override_num_blocks=1), MAX_LENGTH)


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)  # Or every rank would send its objects through GPU 0.
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    is_first = dist.get_rank() == 0
    with local_ray(cluster_arguments().address) if is_first else contextlib.nullcontext():
        # The other ranks join rank 0's cluster here.
        split = distributed_split(packs() if is_first else None, global_batch=8)
        collator = PackedCollator(plain_scalars=True)
        model = torch.nn.parallel.DistributedDataParallel(TinyLM(256, MAX_LENGTH).to(device))
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        for epoch in range(2):
            steps = Steps(split, model, BATCH_SIZE, epochs=epoch + 1, collate_fn=collator)
            ranks = run_epoch(model, optimizer, steps)
            if is_first:
                print(describe_epoch(epoch, ranks), flush=True)
        if not is_first:
            ray.shutdown()
        dist.barrier()  # Leaving this block ends a cluster that rank 0 has started.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
