"""The Hugging Face Trainer on equal splits. A worker dies mid-epoch, and the job resumes."""

import contextlib
import os
import tempfile
from typing import Any

import ray.train.torch
from ray.train.huggingface.transformers import RayTrainReportCallback
from stack_job import BATCH_SIZE, EPOCHS, run, tiny_llama
from transformers import TrainerCallback, TrainingArguments

from ray_equal_split.torch.huggingface import SplitTrainer


class Preempt(TrainerCallback):
    """Ends every worker's process as soon as the first checkpoint is stored."""

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        ray.train.get_all_reported_checkpoints()  # Waits until it is.
        os._exit(1)


def train(config: dict[str, Any]) -> dict[str, int]:
    checkpoint = ray.train.get_checkpoint()
    saved = checkpoint.as_directory() if checkpoint else contextlib.nullcontext()
    with saved as folder, tempfile.TemporaryDirectory() as output_dir:
        trainer = SplitTrainer(
            model=tiny_llama(config["log"]),
            args=TrainingArguments(
                output_dir,
                num_train_epochs=EPOCHS,
                per_device_train_batch_size=BATCH_SIZE,
                learning_rate=3e-3,
                save_steps=4,
                use_cpu=ray.train.torch.get_device().type == "cpu",
            ),
            train_dataset=ray.train.get_dataset_shard("train"),
            callbacks=[RayTrainReportCallback(), *([] if checkpoint else [Preempt()])],
        )
        trainer.train(folder and os.path.join(folder, RayTrainReportCallback.CHECKPOINT_NAME))
    return {"scheduled": trainer.state.max_steps, "taken": trainer.state.global_step}


if __name__ == "__main__":
    run(train, max_failures=1)
