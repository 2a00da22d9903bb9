"""Lightning on equal splits."""

import math
from typing import Any

import lightning
import ray.train.torch
import torch
from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, RayTrainReportCallback
from stack_job import BATCH_SIZE, EPOCHS, run, tiny_llama

from ray_equal_split.torch import PackedCollator, data_loader


class LanguageModel(lightning.LightningModule):
    def __init__(self, model: torch.nn.Module, steps: int) -> None:
        super().__init__()
        self.model, self.steps = model, steps

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=3e-3)
        self.schedule = torch.optim.lr_scheduler.LinearLR(
            optimizer, 1.0, 0.0, total_iters=self.steps
        )
        return [optimizer], [{"scheduler": self.schedule, "interval": "step"}]


def train(config: dict[str, Any]) -> dict[str, int]:
    split = ray.train.get_dataset_shard("train")
    model = tiny_llama(config["log"])
    # With `weighted`, every token of a step counts the same, on any number of ranks.
    collator = PackedCollator.for_model(model)
    loader = data_loader(split, BATCH_SIZE, collate_fn=collator, weighted=True)
    steps = sum(math.ceil(batches / loader.grad_accum) for batches in loader.lengths(EPOCHS))
    module = LanguageModel(model, steps)
    trainer = lightning.Trainer(
        max_epochs=EPOCHS,
        accumulate_grad_batches=loader.grad_accum,
        accelerator=ray.train.torch.get_device().type,
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
        callbacks=[RayTrainReportCallback()],
        enable_checkpointing=False,  # The callback saves them.
        logger=False,
    )
    trainer.fit(module, loader)
    return {"scheduled": module.schedule.total_iters, "taken": module.schedule.last_epoch}


if __name__ == "__main__":
    run(train)
