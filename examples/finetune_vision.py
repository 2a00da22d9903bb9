"""A vision-language model, with at most four images in a pack."""

import numpy as np
import pyarrow as pa
import torch
from fine_tuning import run, sequences_in, tiny_llama, train
from transformers import CLIPVisionConfig, LlavaConfig, LlavaForConditionalGeneration

from ray_equal_split import pack, read_corpus
from ray_equal_split.torch import scored_tokens

IMAGE, PATCHES, MOST_IMAGES = 256, 4, 4
CAPTIONS = [
    {"shades": [n % 5 / 4] * (n % 3), "caption": f"{n % 3} of shade {n % 5}"} for n in range(60)
]


def prepare(table):
    """Stands in for a processor: a placeholder token for each patch, and the images' pixels."""
    rows = []
    for row in table.to_pylist():
        placeholders, caption = (
            [IMAGE] * PATCHES * len(row["shades"]),
            list(row["caption"].encode()),
        )
        rows.append(
            {
                "input_ids": [1, *placeholders, *caption],
                "labels": [-100] * (1 + len(placeholders)) + caption,
                "pixel_values": [np.full((3, 8, 8), shade).tolist() for shade in row["shades"]],
                "images": len(row["shades"]),
            }
        )
    return pa.Table.from_pylist(rows)


def packs_from(path):
    return pack(
        read_corpus(path, transform=prepare),
        80,
        algorithm="tight",
        budgets={"images": MOST_IMAGES},
        per_sequence=["pixel_values"],
    )


def loss_of(model, batch, pixels):
    return model(**batch, **{"pixel_values": pixels.float()} if len(pixels) else {}).loss


def packed(model, batch, step):
    pixels = batch.pop("pixel_values")
    assert len(pixels) <= MOST_IMAGES * len(batch["input_ids"])
    return loss_of(model, batch, pixels)


def one_by_one(model, packs):
    alone = [sequence | {"num_items_in_batch": 1} for sequence in sequences_in(packs)]
    real = (pack for pack in packs.to_pylist() if not pack["repeat"])
    pixels = [torch.tensor(images) for pack in real for images in pack["pixel_values"]]
    losses = (loss_of(model, *example) for example in zip(alone, pixels, strict=True))
    return sum(losses), sum(map(scored_tokens, alone))


def loop():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vision = CLIPVisionConfig(image_size=8, patch_size=4, num_hidden_layers=2, **sizes)
    config = LlavaConfig(vision_config=vision, text_config=tiny_llama(), image_token_index=IMAGE)
    model = LlavaForConditionalGeneration(config)
    for part in (model.model.vision_tower, model.model.multi_modal_projector):
        part.requires_grad_(False)  # A batch may have no image, and DDP wants every gradient.
    return train(model, packed, one_by_one)


if __name__ == "__main__":
    run(loop, packs_from, CAPTIONS)
