"""LoRA on chats with TRL, with validation. A job that loses a worker goes on from its next row.

python examples/finetune_trl.py MODEL train.json val.json OUTPUT_FOLDER
"""

import os
import sys
import tempfile

import ray.train
import torch
from peft import LoraConfig
from ray.train.huggingface.transformers import RayTrainReportCallback
from ray.train.torch import TorchTrainer
from trl import SFTConfig

from ray_equal_split import EqualSplitConfig, pack, read_corpus
from ray_equal_split.text import tokenize
from ray_equal_split.torch.trl import SplitSFTTrainer


def train(job):
    steps = {"eval_strategy": "epoch", "save_steps": 4, "logging_steps": 1, "num_train_epochs": 2}
    learning = {"per_device_train_batch_size": 2, "learning_rate": 1e-3}
    with tempfile.TemporaryDirectory() as folder:  # An old one may hold another job's checkpoints.
        trainer = SplitSFTTrainer(
            job["model"],
            SFTConfig(folder, use_cpu=job["cpu"], **learning, **steps),
            train_dataset=ray.train.get_dataset_shard("train"),
            eval_dataset=ray.train.get_dataset_shard("val"),
            peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
            callbacks=[RayTrainReportCallback()],
        )
        saved = ray.train.get_checkpoint()
        trainer.train(saved and f"{saved.to_directory()}/checkpoint")
    return trainer.state.log_history


def main(model, train_file, val_file, folder, loop=train):
    files, cpu = {"train": train_file, "val": val_file}, torch.cuda.device_count() < 2
    return TorchTrainer(
        loop,
        train_loop_config={"model": model, "cpu": cpu},
        datasets={n: pack(tokenize(read_corpus(f), model), 512) for n, f in files.items()},
        dataset_config=EqualSplitConfig(global_batch=4),
        scaling_config=ray.train.ScalingConfig(num_workers=2, use_gpu=not cpu),
        run_config=ray.train.RunConfig("lora", folder, failure_config=ray.train.FailureConfig(3)),
    ).fit()


if __name__ == "__main__":
    from local_ray import local_ray

    if len(sys.argv) != 5:
        sys.exit(__doc__)
    model = os.path.abspath(sys.argv[1]) if os.path.isdir(sys.argv[1]) else sys.argv[1]
    with local_ray():
        print(main(model, *map(os.path.abspath, sys.argv[2:])).checkpoint)
