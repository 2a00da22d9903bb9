"""Accelerate on equal splits."""

from typing import Any

import ray.train.torch
import torch
from accelerate import Accelerator
from stack_job import BATCH_SIZE, EPOCHS, GRAD_ACCUM, run, tiny_llama

from ray_equal_split.torch import PackedCollator, data_loader, scored_tokens


def train(config: dict[str, Any]) -> dict[str, int]:
    accelerator = Accelerator(
        cpu=ray.train.torch.get_device().type == "cpu",
        gradient_accumulation_steps=GRAD_ACCUM,
        # Otherwise it steps the schedule once for each rank, as if it had sharded the loader.
        step_scheduler_with_optimizer=False,
    )
    split = ray.train.get_dataset_shard("train")
    model = tiny_llama(config["log"])
    collator = PackedCollator.for_model(model)
    loader = data_loader(split, BATCH_SIZE, collate_fn=collator, device=accelerator.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    steps = sum(loader.lengths(EPOCHS)) // GRAD_ACCUM
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=steps)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)

    for _ in range(EPOCHS):
        for batch in loader:
            with accelerator.accumulate(model):
                # Dividing by the mean count over ranks gives all tokens of a batch the same weight.
                tokens = accelerator.reduce(scored_tokens(batch).float(), "mean").clamp(min=1)
                accelerator.backward(model(**batch, num_items_in_batch=tokens).loss)
                optimizer.step()
                optimizer.zero_grad()
                if accelerator.sync_gradients:
                    schedule.step()
    return {"scheduled": steps, "taken": schedule.state_dict()["last_epoch"]}


if __name__ == "__main__":
    run(train)
