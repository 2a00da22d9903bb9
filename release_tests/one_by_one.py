"""Compares a causal model on a packed batch with the same model on each sequence alone."""

import pyarrow as pa
import torch
from torch.nn.functional import cross_entropy

from ray_equal_split import Packer


def differences(model, sequences, collate, max_length, align=1):
    """The largest difference in the logits, that in the loss, and the largest in the gradients."""
    inputs = [torch.tensor(sequence) for sequence in sequences]
    alone = [model(input_ids=tokens[None]).logits[0] for tokens in inputs]
    predictions = torch.cat([x[:-1] for x in alone]).float()  # As Transformers takes its loss.
    loss = cross_entropy(predictions, torch.cat([x[1:] for x in inputs]))

    table = pa.table({"input_ids": sequences, "id": range(len(sequences))})
    packs = Packer(max_length, align=align)(table)
    output = model(**collate(packs))

    logits = []
    flat = len(output.logits) < len(packs)
    start = 0
    for row, ids in enumerate(packs["id"].to_pylist()):
        row, start = (0, start) if flat else (row, 0)
        for index in ids:
            length = len(sequences[index])
            logits.append(output.logits[row, start : start + length] - alone[index])
            start += length + -length % align
    parameters = list(model.parameters())
    gradients = torch.autograd.grad(output.loss - loss, parameters, materialize_grads=True)
    return _largest(logits), _largest([output.loss - loss]), _largest(gradients)


def _largest(tensors):
    return torch.stack([tensor.abs().max() for tensor in tensors]).nan_to_num(1e9).max().item()


def loss_error(model, collator):
    """The loss of packs less that of their sequences alone. Some outgrow a test's window."""
    sequences = [[3 + (n + i * i) % 50 for i in range(n)] for n in (29, 13, 9, 9, 6, 5, 2)]
    alone = [model(ids, labels=ids).loss for ids in map(torch.tensor, zip(sequences))]
    targets = torch.tensor([len(ids) - collator.causal for ids in sequences])
    packs = Packer(36)(pa.table({"input_ids": sequences, "labels": sequences}))
    return abs(
        model(**collator(packs)).loss - torch.stack(alone) @ (targets / targets.sum())
    ).item()


def gradient_error(model, collator):
    """How far the gradient on packs is from that of their sequences alone, as a share of it."""
    sequences = [[3 + (n + i * i) % 50 for i in range(n)] for n in (29, 13, 9, 9, 6, 5, 2)]
    packs = Packer(36)(pa.table({"input_ids": sequences, "labels": sequences}))
    alone = 0
    for ids in map(torch.tensor, zip(sequences)):
        labels = ids.clone()
        labels[0, 0] = -100  # Or a soft prompt would predict it.
        inputs = {"input_ids": ids, "labels": labels, "attention_mask": torch.ones_like(ids)}
        alone += model(**inputs, num_items_in_batch=1).loss
    packed = model(**collator(packs), num_items_in_batch=1).loss
    trained = [weights for weights in model.parameters() if weights.requires_grad]
    expected, found = (
        torch.cat([g.flatten() for g in torch.autograd.grad(loss, trained, materialize_grads=True)])
        for loss in (alone, packed)
    )
    return float((found - expected).norm() / expected.norm())
