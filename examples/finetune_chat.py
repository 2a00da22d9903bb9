"""Chat fine-tuning from a JSON file. Only the assistant's turns are scored."""

import torch
from byte_tokenizer import byte_tokenizer
from fine_tuning import run, sequences_in, tiny_llama, train
from transformers import LlamaForCausalLM

from ray_equal_split import pack, read_corpus
from ray_equal_split.text import tokenize
from ray_equal_split.torch import scored_tokens

CHATS = [
    {
        "messages": [
            {"role": "user", "content": f"Count to {n % 12 + 1}."},
            {"role": "assistant", "content": " ".join(map(str, range(1, n % 12 + 2)))},
        ]
    }
    for n in range(120)
]


def packs_from(path):
    return pack(tokenize(read_corpus(path), byte_tokenizer()), 192)


def packed(model, batch, step):
    return model(**batch).loss


def one_by_one(model, packs):
    alone = list(sequences_in(packs))
    return sum(model(**s, num_items_in_batch=1).loss for s in alone), sum(map(scored_tokens, alone))


def loop():
    torch.manual_seed(0)
    return train(LlamaForCausalLM(tiny_llama()), packed, one_by_one)


if __name__ == "__main__":
    run(loop, packs_from, CHATS)
