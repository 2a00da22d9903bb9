"""Train an image classifier with `Steps`. Its steps are the same on any number of workers.

The images are generated: each has one bright quarter, and the class says which. For real ones, use
`ray.data.read_images`, and shuffle the files with a seeded `FileShuffleConfig`.
"""

import numpy as np
import ray
import ray.train.torch
import torch
from launch import cluster_arguments, fit
from local_ray import local_ray
from torch.nn.functional import cross_entropy

from ray_equal_split import EqualSplitConfig
from ray_equal_split.torch import Steps

IMAGES, SIDE, CLASSES = 203, 224, 4  # An image has 150 KB, and 203 divides by no batch size.


def draw(row):
    label = row["id"] % CLASSES
    image = np.random.default_rng(row["id"]).integers(0, 128, (3, SIDE, SIDE), np.uint8)
    top, left = (SIDE // 2 * place for place in divmod(label, 2))
    image[:, top : top + SIDE // 2, left : left + SIDE // 2] += 127
    return {"image": image, "label": label}


def loop():
    torch.manual_seed(0)
    layers = torch.nn.AvgPool2d(56), torch.nn.Flatten(), torch.nn.Linear(3 * 4 * 4, CLASSES)
    model = ray.train.torch.prepare_model(torch.nn.Sequential(*layers))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    steps = Steps(ray.train.get_dataset_shard("train"), model, 8, epochs=2, own_loss=True)
    for step in steps:
        for batch in step:
            logits = model(batch["image"] / 255 - 0.5)
            each = cross_entropy(logits, batch["label"], reduction="none")
            # A padding row evens out the ranks, and must stay out of the loss.
            step.track((each * ~batch["repeat"]).sum() / batch["num_items_in_batch"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(step.loss)
    return losses


if __name__ == "__main__":
    args = cluster_arguments()
    with local_ray(args.address):
        data = {"train": ray.data.range(IMAGES, override_num_blocks=4).map(draw)}
        config = EqualSplitConfig(global_batch=32)
        losses = fit(loop, 2, storage=args.storage, datasets=data, dataset_config=config)
    print(f"{len(losses)} steps, from a loss of {losses[0]:.3f} to {losses[-1]:.3f}")
