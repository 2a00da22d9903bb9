"""Loads the user's tokenizer, and carries it to the tasks."""

import copy
import functools
import json
import os
import pickle
import re
from typing import Any

from ..._common.chance import hex_digest
from ..._common.tokenizers import metadata_for

_ENCODING_METHODS = ("__call__", "_encode_plus", "_batch_encode_plus")
_RESERVED = re.compile(r"reserved|unused|dummy|place.?holder|(special|control|extra\w*)_\d+", re.I)


class Model:
    """A Transformers tokenizer, and what encoding needs to know of it.

    Importing Transformers takes a process several seconds, and documents do not need it. So a
    pickled `Model` unpickles its `tokenizer` only when that is first used.

    Attributes:
        backend: The JSON that describes it to the `tokenizers` library.
        is_custom: Whether its class encodes in a way of its own, which `backend` does not describe.
        starts: The ids that it puts before a document.
        ends: The ids that end a document, and `end_text` their spelling.
        size: One more than its highest id.
        added: The spelling of each id that was added to its vocabulary, and is not just reserved.
        metadata: What a column of its tokens says of it.
    """

    def __init__(self, given: Any) -> None:
        self.tokenizer = tokenizer = _loaded(given)
        self.splits_special_tokens = bool(tokenizer.split_special_tokens)
        with_specials, bare = (
            tokenizer(["a"], add_special_tokens=specials)["input_ids"][0]
            for specials in (True, False)
        )
        start = with_specials.index(bare[0]) if bare else len(with_specials)
        self.starts = with_specials[:start]
        self.ends = with_specials[start + len(bare) :]
        if not self.ends and tokenizer.eos_token_id is not None:
            self.ends = [tokenizer.eos_token_id]
        self.end_text = "".join(tokenizer.convert_ids_to_tokens(self.ends))
        self.backend: str = tokenizer.backend_tokenizer.to_str()  # The calls switched padding off.
        self.is_custom = _encodes_in_its_own_way(tokenizer)
        vocabulary = tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False)
        self.size = 1 + max([*vocabulary.values(), *tokenizer.added_tokens_decoder])
        pieces = json.dumps(sorted(vocabulary, key=vocabulary.__getitem__))
        name = str(tokenizer.name_or_path).rstrip("/").rpartition("/")[2]
        self.added = {
            number: token.content
            for number, token in tokenizer.added_tokens_decoder.items()
            if vocabulary.get(token.content) != number and not _RESERVED.search(token.content)
        }
        self.metadata = metadata_for(
            hex_digest(pieces), name or type(tokenizer).__name__, self.added
        )

    @functools.cached_property
    def tokenizer(self) -> Any:
        return pickle.loads(self._pickled)

    @functools.cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps(self.tokenizer)

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_pickled": self._pickled}
        state.pop("tokenizer", None)
        return state

    def vocabulary_digest(self) -> str:
        return hex_digest(json.dumps(sorted(self.tokenizer.get_vocab().items())))


def _encodes_in_its_own_way(tokenizer: Any) -> bool:
    from transformers import PreTrainedTokenizerFast as Usual

    own = type(tokenizer)
    return any(getattr(own, n, None) is not getattr(Usual, n, None) for n in _ENCODING_METHODS)


def _loaded(tokenizer: Any) -> Any:
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _from_pretrained(os.fspath(tokenizer))
    elif processor_has := getattr(tokenizer, "tokenizer", None):  # A processor.
        template, tokenizer = tokenizer.chat_template, copy.copy(processor_has)
        tokenizer.chat_template = template or tokenizer.chat_template
    if not getattr(tokenizer, "is_fast", False):
        raise TypeError(
            "tokenizer must be a name, a folder, or one of Transformers' fast tokenizers, which "
            f"know where each token lies in the text; got {type(tokenizer).__name__}"
        )
    if getattr(tokenizer, "sanitize_control_tokens", False):
        raise ValueError(
            "a tokenizer with sanitize_control_tokens would split the chat template's own tokens "
            "too; set it to False"
        )
    return tokenizer


def _from_pretrained(name: str) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise ValueError(
            'tokenizing needs the extra: pip install "ray-equal-split[text]"'
        ) from None
    try:
        return AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load the tokenizer {name!r}: {error}") from error
