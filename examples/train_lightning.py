"""Lightning on equal splits."""

from typing import Any

import lightning
import ray.train.torch
import torch
from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, RayTrainReportCallback
from stack_job import BATCH_SIZE, EPOCHS, GRAD_ACCUM, run, tiny_llama

from ray_equal_split.torch import PackedCollator, data_loader, scored_tokens


class LanguageModel(lightning.LightningModule):
    def __init__(self, model: torch.nn.Module, steps: int) -> None:
        super().__init__()
        self.model, self.steps = model, steps

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        # Dividing by the mean count over ranks gives all tokens of a batch the same weight.
        tokens = self.trainer.strategy.reduce(scored_tokens(batch).float(), reduce_op="mean")
        return self.model(**batch, num_items_in_batch=tokens.clamp(min=1)).loss

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=3e-3)
        self.schedule = torch.optim.lr_scheduler.LinearLR(
            optimizer, 1.0, 0.0, total_iters=self.steps
        )
        return [optimizer], [{"scheduler": self.schedule, "interval": "step"}]


def train(config: dict[str, Any]) -> dict[str, int]:
    split = ray.train.get_dataset_shard("train")
    model = tiny_llama(config["log"])
    loader = data_loader(split, BATCH_SIZE, collate_fn=PackedCollator.for_model(model))
    module = LanguageModel(model, steps=sum(loader.lengths(EPOCHS)) // GRAD_ACCUM)
    trainer = lightning.Trainer(
        max_epochs=EPOCHS,
        accumulate_grad_batches=GRAD_ACCUM,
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
