"""Real text for the benchmarks: the code and prose of the installed Python and its packages."""

import re
import sysconfig
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# SmolLM2 has no tokens for some bytes of these, and a peer would stop at them.
_ODD = re.compile("[\x00-\x08\x0b-\x1f\x7f\U00040000-\U0010ffff]")
_SPECIAL = re.compile(r"<\|\w+\|>|<\w+>")
_CYRILLIC = {ord("a") + letter: 0x430 + letter for letter in range(26)}


def _files(seed: int) -> Iterator[str]:
    """Their texts in a seeded order, again and again."""
    roots = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")}
    found = {path for root in roots for path in root.rglob("*")}
    paths = sorted(p for p in found if p.suffix in (".py", ".pyi", ".md", ".rst") and p.is_file())
    rng = np.random.default_rng(seed)
    while True:
        for number in rng.permutation(len(paths)):
            yield _ODD.sub("", paths[number].read_text("utf-8", "ignore"))


def pieces(median: int, seed: int = 0) -> Iterator[str]:
    """Endless texts with lognormal lengths, of which half have over `median` characters."""
    rng = np.random.default_rng(seed)
    for text in _files(seed):
        lengths = 1 + rng.lognormal(np.log(median), 1, 8 + len(text) // median).astype(int)
        edges = [0, *(edge for edge in lengths.cumsum().tolist() if edge < len(text)), len(text)]
        yield from filter(str.strip, (text[start:stop] for start, stop in pairwise(edges)))


def take_bytes(texts: Iterator[str], nbytes: int) -> list[str]:
    taken = []
    while nbytes > 0:
        taken.append(next(texts))
        nbytes -= len(taken[-1].encode())
    return taken


def take_chats(texts: Iterator[str], count: int, turns: int, ascii: bool) -> list[list[dict]]:
    """Unless `ascii`, the small letters are Cyrillic ones, and each message ends in an emoji."""

    def message(number: int, text: str) -> dict[str, str]:
        # A peer would take a message's "<|im_end|>" for the template's own token.
        text = _SPECIAL.sub("token", text.encode("ascii", "ignore").decode())
        content = text if ascii else f"{text.translate(_CYRILLIC)} 😀"
        return {"role": ("user", "assistant")[number % 2], "content": content}

    return [[message(*each) for each in enumerate(islice(texts, turns))] for _ in range(count)]
