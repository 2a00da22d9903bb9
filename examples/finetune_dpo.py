"""Direct preference optimization on packed pairs. The two sides of a pair share their prompt."""

import copy
from functools import partial

import torch
import torch.distributed as dist
from byte_tokenizer import byte_tokenizer
from fine_tuning import run, sequences_in, tiny_llama, train
from torch.nn.functional import logsigmoid
from transformers import LlamaForCausalLM

from ray_equal_split import pack, read_corpus
from ray_equal_split.text import tokenize
from ray_equal_split.torch import scored_tokens, sequence_logprobs

BETA = 0.1
PAIRS = [
    {
        "question": f"What is {n} squared?",
        "chosen": str(n * n),
        "rejected": "No idea" + "!" * (n % 9),
    }
    for n in range(71)
]


def packs_from(path):
    return pack(tokenize(read_corpus(path), byte_tokenizer()), 200, share_prefix=True)


def dpo_losses(ratios):
    """`ratios` are each sequence's log-probability less the reference's: chosen, rejected, ..."""
    chosen, rejected = ratios.view(-1, 2).unbind(1)
    return -logsigmoid(BETA * (chosen - rejected))


def packed(reference, model, batch, step):
    own, theirs = (sequence_logprobs(m(**batch).logits, batch) for m in (model, reference))
    # A pack that only fills up a step scores nothing, and its pairs must not count.
    is_real = scored_tokens(batch, per_sequence=True).view(-1, 2).any(1)
    pairs_per_rank = step.sequences / 2 / dist.get_world_size()  # DDP averages over the ranks.
    return (dpo_losses(own - theirs) * is_real).sum() / pairs_per_rank


def one_by_one(reference, model, packs):
    def logprob(model, sequence):
        return -model(**sequence, num_items_in_batch=1).loss

    ratios = [logprob(model, s) - logprob(reference, s) for s in sequences_in(packs)]
    return dpo_losses(torch.tensor(ratios)).sum(), len(ratios) // 2


def loop():
    torch.manual_seed(0)
    model = LlamaForCausalLM(tiny_llama())
    reference = copy.deepcopy(model).requires_grad_(False)
    return train(model, partial(packed, reference), partial(one_by_one, reference))


if __name__ == "__main__":
    run(loop, packs_from, PAIRS)
