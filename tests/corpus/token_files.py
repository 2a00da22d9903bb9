"""Token files of each layout, written from their specifications, and stores that count or fail."""

import struct
import threading
from itertools import chain, islice
from pathlib import Path

import numpy as np
from fsspec.implementations.local import LocalFileSystem

END = 50256
_counting = threading.Lock()


def documents(count, first=0, longest=60):
    """Each starts with its own number, in two tokens, and ends with the end token."""
    random = np.random.default_rng(first)
    lengths = random.integers(0, longest, count)
    tokens = iter(random.integers(9, 50_000, lengths.sum()).tolist())
    return [
        [*divmod(number, 50_000), *islice(tokens, length), END]
        for number, length in enumerate(lengths, first)
    ]


def number_of(row):
    return row["input_ids"][0] * 50_000 + row["input_ids"][1]


def flat(docs, dtype="<u2"):
    return np.array(list(chain.from_iterable(docs)), dtype)


def write_megatron(prefix, docs, dtype="<u2", sentence=None, modes=False):
    """With `sentence`, each document is cut into sequences of that many tokens."""
    parts = [
        [d[i : i + (sentence or len(d))] for i in range(0, len(d), sentence or len(d) or 1)]
        for d in docs
    ]
    lengths = np.array([len(part) for doc in parts for part in doc], "<i4")
    offsets = (lengths.cumsum(dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    bounds = np.cumsum([0, *map(len, parts)], dtype="<i8")
    code = {"u1": 1, "<i4": 4, "<i8": 5, "<f8": 6, "<u2": 8}[dtype]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(bounds))
    arrays = b"".join(array.tobytes() for array in (lengths, offsets, bounds))
    prefix.with_name(f"{prefix.name}.idx").write_bytes(
        header + arrays + bytes(len(lengths) * modes)
    )
    flat(docs, dtype).tofile(prefix.with_name(f"{prefix.name}.bin"))
    return prefix


def write_flat(path, docs, dtype="<u2"):
    flat(docs, dtype).tofile(path)
    return path


def write_llm_c(path, docs, dtype="<u2"):
    tokens, header = flat(docs, dtype), np.zeros(256, "<i4")
    header[:3] = *((20240520, 1) if dtype == "<u2" else (20240801, 7)), len(tokens)
    path.write_bytes(header.tobytes() + tokens.tobytes())
    return path


class CountingStore(LocalFileSystem):
    cachable = False
    fetched = 0

    def _open(self, path, mode="rb", **options):
        file = super()._open(path, mode, **options)

        def read(size=-1):
            data = file.f.read(size)
            with _counting:
                self.fetched += len(data)
            return data

        file.read = read
        return file


class Flaky(LocalFileSystem):
    """It fails while a file called "down" lies in a folder above."""

    def info(self, path, **options):
        if any((folder / "down").exists() for folder in Path(path).parents):
            raise ConnectionError("no route")
        return super().info(path, **options)
