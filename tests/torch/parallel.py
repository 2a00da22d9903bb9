"""What each of four gloo ranks does for test_parallel.py. It needs no Ray and no Transformers."""

import pyarrow as pa
import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_gather
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from ray_equal_split import Packer
from ray_equal_split.torch import PackedCollator, optimizer_steps, shard_batch

RANKS = 4
SEQUENCES = [[3 + (n + i * i) % 50 for i in range(n)] for n in (37, 21, 16, 30, 9, 3, 44, 12, 25)]


class Model(torch.nn.Module):
    """One layer of attention. `attend` gets the queries, keys and values of this rank's tokens."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.positions = torch.nn.Embedding(64, 8), torch.nn.Embedding(64, 8)
        self.qkv, self.head = torch.nn.Linear(8, 24), torch.nn.Linear(8, 64)

    def forward(self, attend, input_ids, position_ids, shift_labels, num_items_in_batch, **batch):
        hidden = self.tokens(input_ids) + self.positions(position_ids)
        logits = self.head(hidden + attend(self.qkv(hidden), batch))
        loss = cross_entropy(logits.flatten(0, 1), shift_labels.flatten(), reduction="sum")
        return loss / num_items_in_batch


def causal(qkv):
    return scaled_dot_product_attention(*qkv[None].chunk(3, -1), is_causal=True)[0]


def within_bounds(qkv, batch):
    lengths = batch["cu_seq_lens_q"].diff().tolist()
    assert max(lengths) == batch["max_length_q"]
    seen = torch.cat([causal(part) for part in qkv.flatten(0, 1).split(lengths)])
    return seen.unflatten(0, qkv.shape[:2])


def contiguous(qkv, batch):
    """As Ulysses: the rows are put together again, and the bounds are those of the whole."""
    seen = within_bounds(torch.cat(all_gather(qkv), 1), batch)
    return seen.chunk(RANKS, 1)[dist.get_rank()]


def zigzag(qkv, batch):
    """As ring attention: the bounds are this rank's, and each sequence has two slices here."""
    lengths, rank = batch["cu_seq_lens_q"].diff().tolist(), dist.get_rank()
    assert max(lengths) == batch["max_length_q"]
    seen = []
    for parts in zip(*(each.flatten(0, 1).split(lengths) for each in all_gather(qkv)), strict=True):
        firsts, mirrors = zip(*(part.chunk(2) for part in parts), strict=True)
        slices = causal(torch.cat([*firsts, *reversed(mirrors)])).chunk(2 * RANKS)
        seen += slices[rank], slices[-1 - rank]
    return torch.cat(seen).unflatten(0, qkv.shape[:2])


def one_rank():
    """The mean loss and its gradients, from each sequence alone."""
    model, count = Model(), sum(len(ids) - 1 for ids in SEQUENCES)
    loss = 0
    for ids in SEQUENCES:
        inputs = [ids], [range(len(ids))], [[*ids[1:], -100]]
        loss += model(lambda qkv, _: causal(qkv[0])[None], *map(torch.tensor, inputs), count)
    return loss.detach(), torch.autograd.grad(loss, list(model.parameters()))


def check_step(batches, attend):
    model = torch.nn.parallel.DistributedDataParallel(Model())
    (step,), loss = optimizer_steps(batches, len(batches)), 0
    for batch in step:
        (part := model(attend, **batch)).backward()
        loss += part.detach() / RANKS
    dist.all_reduce(loss)
    torch.testing.assert_close((loss, [p.grad for p in model.parameters()]), one_rank())


def run(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    table = pa.table({"input_ids": SEQUENCES})
    for attend, align in ((contiguous, 1), (zigzag, 2 * RANKS)):
        packs = Packer(64, align=align)(table)
        for flatten in (False, True):
            collate = PackedCollator(flatten=flatten, pad_to_multiple_of=RANKS)
            batches = collate(packs[:3]), collate(packs[3:])
            check_step([shard_batch(b, rank, RANKS, attend.__name__) for b in batches], attend)

    # Data parallelism: each rank has two batches of its own.
    packs = Packer(44, max_sequences=1)(table[2:])
    packs = pa.concat_tables([Packer(64)(table[:2]), packs])
    own = [PackedCollator()(packs[n : n + 1]) for n in (rank, RANKS + rank)]
    check_step([shard_batch(batch, 0, 1) for batch in own], within_bounds)
    dist.destroy_process_group()
