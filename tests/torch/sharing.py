"""Groups whose sequences begin alike, and a model's results for their sequences run one by one."""

import random

import pyarrow as pa
import torch

from ray_equal_split.torch import sequence_logprobs

X = -100


def groups(count=6, seed=0, longest=14):
    """Each is a list of (ids, labels). A sequence goes on from any place in the one before it."""
    draw, found = random.Random(seed), []
    for _ in range(count):
        group, ids = [], []
        for _ in range(draw.randint(1, 4)):
            start = ids[: draw.randint(len(ids) // 2, len(ids))]
            prompt = start + draw.choices(
                range(3, 60), k=draw.randint(not start, longest // (1 + len(start)))
            )
            answer = draw.choices(range(3, 60), k=draw.randint(1, 5))
            group.append((ids := prompt + answer, [X] * len(prompt) + answer))
        found.append(group)
    return found


def table_of(groups):
    return pa.table(
        {
            "input_ids": [[token for ids, _ in group for token in ids] for group in groups],
            "labels": [[label for _, labels in group for label in labels] for group in groups],
            "part_lengths": [[len(ids) for ids, _ in group] for group in groups],
            "id": range(len(groups)),
        }
    )


def in_order(groups, packs):
    return [part for ids in packs["id"].to_pylist() for number in ids for part in groups[number]]


def check_like_alone(model, batch, parts, reference=None, tolerance=1e-4):
    """The loss, each log-probability and, if they are on, the gradients are those of the parts."""
    reference = reference or model
    tensors = ([torch.tensor([values], device=model.device) for values in part] for part in parts)
    alone = [reference(ids, labels=labels, num_items_in_batch=1).loss for ids, labels in tensors]
    output, close = model(**batch, num_items_in_batch=1), {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(output.loss, sum(alone), **close)
    torch.testing.assert_close(
        sequence_logprobs(output.logits, batch), -torch.stack(alone), **close
    )
    if torch.is_grad_enabled():
        found, expected = (
            torch.autograd.grad(loss, list(owner.parameters()), materialize_grads=True)
            for loss, owner in ((output.loss, model), (sum(alone), reference))
        )
        torch.testing.assert_close(found, expected, rtol=10 * tolerance, atol=10 * tolerance)
