"""Small tokenizers in the styles of well-known models, and odd text to try them on."""

import functools
import json
import random

from byte_tokenizer import TEMPLATE
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import PreTrainedTokenizerFast

ATOMS = [
    *("the", "quick", "brown", "fox", "isn't", "HE'LL", "we're", "12", "3456789", "3.14"),
    *("def", "f(x):", "return"),
    *(" ", " ", " ", "  ", "\n", "\n\n", "\r\n", "\t", " \n ", "\xa0", "\u3000", "\u2028", "\x85"),
    *("é", "e\u0301", "Å", "\u212b", "ß", "İ", "ǅ", "ﬁ", "\u0958", "한", "\u1112\u1161\u11ab"),
    *("你好", "世界", "привет", "مرحبا", "नमस्ते", "٣", "Ⅷ", "²", "😀", "👩\u200d👧", "\U0001e4d0"),
    *("\x00", "\x04", "\x1b[0m", "\x1c", "\x7f", "\ufeff", "\ufffd", "\U0010ffff", "▁", "Ġ"),
    *("<|end|>", "<|turn|>", "<tag>", " <tag> ", "<|en", "<0x41>", "<unk>", "!!", "...", "_"),
]


def odd_text(rng, most=12):
    return "".join(rng.choices(ATOMS, k=rng.randint(1, most)))


def _words(digits):
    return pre_tokenizers.Split(
        Regex(
            rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
            r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        ),
        "isolated",
    )


def _trained(model, normalizer, pre_tokenizer, alphabet=(), special=()):
    backend = Tokenizer(model)
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    rng = random.Random(0)
    texts = ["".join(rng.choices(ATOMS[:45], k=12)) for _ in range(400)]
    trainer = trainers.BpeTrainer(
        vocab_size=700,
        initial_alphabet=list(alphabet),
        special_tokens=list(special),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return backend


def _byte_level(split=None, normalizer=None, prefix=False, trim=False, **model):
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=split is None)
    pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes]) if split else to_bytes
    backend = _trained(models.BPE(**model), normalizer, pre_tokenizer, to_bytes.alphabet())
    backend.post_processor = processors.ByteLevel(trim_offsets=trim)
    backend.decoder = decoders.ByteLevel()
    return backend


def _pieces(normalizer, pre_tokenizer):
    """SentencePiece's kind: a space is "▁", and a character that it lacks is spelled in bytes."""
    model = models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    in_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    backend = _trained(model, normalizer, pre_tokenizer, special=["<unk>", *in_bytes])
    described = json.loads(backend.to_str())
    del described["added_tokens"][1:]  # The bytes stay in the vocabulary alone.
    return Tokenizer.from_str(json.dumps(described))


STYLES = {
    "gpt2": _byte_level,
    "llama3": lambda: _byte_level(_words(r"\p{N}{1,3}"), ignore_merges=True),
    "qwen": lambda: _byte_level(_words(r"\p{N}"), normalizers.NFC()),
    "gemma": lambda: _pieces(
        normalizers.Replace(" ", "▁"), pre_tokenizers.Split(" ", "merged_with_previous")
    ),
    "llama2": lambda: _pieces(None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "prepending": lambda: _pieces(
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None
    ),
    "roberta": lambda: _byte_level(prefix=True, trim=True),
    "trimming": lambda: _byte_level(trim=True),
    "lowercase": lambda: _byte_level(normalizer=normalizers.Lowercase()),
    "nfkc": lambda: _byte_level(normalizer=normalizers.NFKC()),
    "no bytes": lambda: _trained(
        models.BPE(unk_token="<unk>"), None, pre_tokenizers.Whitespace(), special=["<unk>"]
    ),
}
TAGS = {
    "plain": {"normalized": False},
    "normalized": {"normalized": True},
    "left": {"lstrip": True, "normalized": False},
    "right": {"rstrip": True, "normalized": False},
    "word": {"single_word": True, "normalized": False},
}


@functools.cache
def styled(style, tag="plain"):
    """A tokenizer of one of the `STYLES`, whose added token "<tag>" is of one of the `TAGS`."""
    backend = STYLES[style]()
    backend.add_tokens([AddedToken("<tag>", **TAGS[tag])])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|end|>",
        extra_special_tokens=["<|turn|>"],
        chat_template=TEMPLATE,
    )
