"""Accelerate on equal splits."""

import math
from typing import Any

import ray.train.torch
import torch
from accelerate import Accelerator
from stack_job import BATCH_SIZE, EPOCHS, run, tiny_llama

from ray_equal_split.torch import PackedCollator, data_loader


def train(config: dict[str, Any]) -> dict[str, int]:
    split = ray.train.get_dataset_shard("train")
    model, device = tiny_llama(config["log"]), ray.train.torch.get_device()
    collator = PackedCollator.for_model(model)
    # With `weighted`, every token of a step counts the same, on any number of ranks.
    loader = data_loader(split, BATCH_SIZE, collate_fn=collator, device=device, weighted=True)
    accelerator = Accelerator(
        cpu=device.type == "cpu",
        gradient_accumulation_steps=loader.grad_accum,
        # Otherwise it steps the schedule once for each rank, as if it had sharded the loader.
        step_scheduler_with_optimizer=False,
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    steps = sum(math.ceil(batches / loader.grad_accum) for batches in loader.lengths(EPOCHS))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=steps)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)

    for _ in range(EPOCHS):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
                if accelerator.sync_gradients:
                    schedule.step()
    return {"scheduled": steps, "taken": schedule.state_dict()["last_epoch"]}


if __name__ == "__main__":
    run(train)
