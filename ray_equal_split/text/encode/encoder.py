"""Turns texts into ids: with `fastokens` where that fits the tokenizer, else with Transformers.

The ids are always those of Transformers. A text for which `fastokens` is known to give others, or
which it refuses, goes to Transformers, and a sample of every batch is encoded by both.
"""

import functools
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import chain, filterfalse
from typing import Any, NamedTuple

import numpy as np

from ..._common.runs import ceil_div, offsets_of
from ..render.guard import BREAK, broken
from .model import Model

_SLOW_BATCH_CHARS = 1 << 18  # Transformers needs over 100 bytes for each character of a batch.
_SAMPLES, _SAMPLE_CHARS = 4, 512
_PROBE = "Hi there,  it's 1234 \n\n\tnaïve 世界 😀 x"
_NOT_A_LENGTH = 1 << 40


class Encoded(NamedTuple):
    """The ids of several texts end to end, and how many each text has."""

    ids: np.ndarray
    counts: np.ndarray


class Disagreement(Exception):
    """`fastokens` gave other ids than Transformers for the text in `args`."""


def why_slow(model: Model) -> str:
    """Why `fastokens` does not fit the model, or nothing.

    It is tried with only the first tokens and no merges, since loading them all takes a second.
    """
    described = json.loads(model.backend)
    if described["model"].get("type") == "BPE":
        pieces = described["model"]["vocab"]
        kept = [piece for piece in pieces if len(piece) == 1 or piece.startswith("<")]
        described["model"] |= {"vocab": {piece: n for n, piece in enumerate(kept)}, "merges": []}
        described["added_tokens"] = []
    return _fastokens_for(model, described)[1]


def _fastokens_for(model: Model, described: dict[str, Any]) -> tuple[Any, str]:
    """The tokenizer of `fastokens`, or None and the reason."""
    if model.is_custom or described["model"].get("dropout"):
        return None, "the tokenizer encodes in a way of its own"
    try:
        import fastokens

        # Start and end tokens are added later, and RoBERTa's post-processor would be refused.
        bare = described | {"post_processor": None, "decoder": None}
        return fastokens.Tokenizer.from_json_str(json.dumps(bare)), ""
    except (ImportError, ValueError) as error:
        return None, str(error)


class Encoder:
    """One process's encoders for a `Model`."""

    def __init__(self, model: Model, split_special_tokens: bool) -> None:
        import tokenizers

        self.model, self.splits = model, split_special_tokens
        self._backend = tokenizers.Tokenizer.from_str(model.backend)
        self._backend.encode_special_tokens = split_special_tokens
        self._described = described = json.loads(model.backend)
        self._fast, _ = _fastokens_for(model, described)
        self._traps = [BREAK, "'\u017f"]  # It does not take the long s for an s in another case.
        if described["model"].get("byte_fallback"):
            # It takes the spelling of a byte's token for that token, and so a split special one.
            special = (t["content"] for t in described["added_tokens"] if t["special"])
            self._traps += ["<0x", *(special if split_special_tokens else ())]
        del described["model"]["vocab"]
        described["model"].pop("merges", None)

    def encode(self, texts: Sequence[str], fast: bool = True) -> Encoded:
        """Raises a `Disagreement` if the sample shows one, which cannot happen without `fast`."""
        if not (fast and self._fast):
            return _joined(self._slowly(texts))
        self._compare(texts)
        return self._either_way(texts)

    def offsets(self, texts: Sequence[str]) -> Iterator[tuple[list[int], np.ndarray]]:
        """Each text's ids, and the characters at which each token starts and stops."""
        for batch in _batches(texts):
            for encoding in self._encodings(batch, offsets=True):
                yield encoding.ids, np.array(encoding.offsets, np.int64).reshape(-1, 2)

    @functools.cached_property
    def token_bytes(self) -> np.ndarray | None:
        """How many bytes of text each id stands for, if sums of those are the tokens' offsets.

        They are not if the tokenizer adds or rewrites text, or trims the offsets.
        """
        model, vocabulary = self._described["model"], self._backend.get_vocab()
        normalizer = self._described["normalizer"]
        steps = (normalizer or {}).get("normalizers", [normalizer] if normalizer else [])
        if self.model.is_custom or not all(map(_keeps_lengths, steps)):
            return None
        lengths = np.zeros(max(vocabulary.values()) + 1, np.int64)
        is_byte_level = "ByteLevel" in json.dumps(self._described["pre_tokenizer"])
        lengths[list(vocabulary.values())] = list(map(len if is_byte_level else _bytes, vocabulary))
        for added in self._described["added_tokens"]:
            lengths[added["id"]] = len(added["content"].encode())
        if model.get("unk_token") in vocabulary:
            lengths[vocabulary[model["unk_token"]]] = _NOT_A_LENGTH
        ((ids, offsets),) = self.offsets([probe := _PROBE.encode("ascii", "ignore").decode()])
        edges = offsets_of(lengths[ids])
        fits = edges[-1] == len(probe) and np.array_equal(offsets, np.c_[edges[:-1], edges[1:]])
        return lengths if fits else None

    def is_rewritten(self, text: str) -> bool:
        """Whether the normalizer changes this text, so that `token_bytes` does not hold for it."""
        return self._normalizes and not (text.isascii() or unicodedata.is_normalized("NFC", text))

    @functools.cached_property
    def _normalizes(self) -> bool:
        return "NFC" in json.dumps(self._described["normalizer"])

    def can_be_text(self, token: str) -> bool:
        """Whether a special token's spelling gives other ids than its own, once it is `broken`."""
        if self.model.is_custom:
            return False
        return self._backend.token_to_id(token) not in self._encodings([broken(token)])[0].ids

    @functools.cached_property
    def _mending(self) -> Any:
        """The backend, taking each `BREAK` out after it has split the text at special tokens."""
        from tokenizers import Tokenizer, normalizers

        backend = Tokenizer.from_str(self.model.backend)
        usual = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), *usual])
        return backend

    def _quickly(self, texts: Sequence[str]) -> Encoded | None:
        """None if `fastokens` does not suit one of the texts."""
        wide = list(filterfalse(str.isascii, texts))
        for trap in self._traps:
            if any(trap in text for text in (texts if trap.isascii() else wide)):
                return None
        try:
            ids, offsets = self._fast.encode_batch_flat(texts, split_special_tokens=self.splits)
        except ValueError:  # Such as for a byte that the vocabulary lacks.
            return None
        return Encoded(np.frombuffer(ids, np.int32), np.diff(np.frombuffer(offsets, np.int64)))

    def _either_way(self, texts: Sequence[str]) -> Encoded:
        """A batch with a text for Transformers is halved, so that its other texts stay quick."""
        if encoded := self._quickly(texts):
            return encoded
        if len(texts) == 1:
            return _joined(self._slowly(texts))
        half = len(texts) // 2
        parts = self._either_way(texts[:half]), self._either_way(texts[half:])
        return Encoded(*map(np.concatenate, zip(*parts, strict=True)))

    def _slowly(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = chain.from_iterable(map(self._encodings, _batches(texts)))
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def _encodings(self, texts: list[str], offsets: bool = False) -> list[Any]:
        if self.model.is_custom:
            options = {"split_special_tokens": self.splits, "verbose": False}
            return self.model.tokenizer(texts, add_special_tokens=False, **options).encodings
        backend = self._mending if any(BREAK in text for text in texts) else self._backend
        encode = backend.encode_batch if offsets else backend.encode_batch_fast
        return encode(texts, add_special_tokens=False)

    def _compare(self, texts: Sequence[str]) -> None:
        samples = [text[:_SAMPLE_CHARS] for text in texts[:: ceil_div(len(texts), _SAMPLES) or 1]]
        for sample, expected in zip(samples, self._slowly(samples), strict=True):
            if not np.array_equal(self._either_way([sample]).ids, expected):
                raise Disagreement(sample)


def _joined(rows: list[np.ndarray]) -> Encoded:
    counts = np.fromiter(map(len, rows), np.int64, len(rows))
    return Encoded(np.concatenate([np.zeros(0, np.int32), *rows]), counts)


def _batches(texts: Sequence[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text) + 1) >= _SLOW_BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _keeps_lengths(normalizer: dict[str, Any]) -> bool:
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    return normalizer in ({"type": "NFC"}, spaces)


def _bytes(piece: str) -> int:
    """The bytes that a token of SentencePiece's kind stands for."""
    return 1 if re.fullmatch(r"<0x[0-9A-F]{2}>", piece) else len(piece.replace("▁", " ").encode())
