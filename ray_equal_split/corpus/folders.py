"""What a folder may hold beside its training rows. Pure: it goes by the names of the files."""

import re
from collections.abc import Iterator, Sequence

# What `datasets` writes about a dataset, and the copies of its rows that `map` leaves behind.
_ABOUT = re.compile(r"/dataset_infos?\.json$")
_CACHE = re.compile(r"/cache-[0-9a-f]{8,}(_\d+_of_\d+)?\.arrow$")
_SPLIT = re.compile(
    r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?:ing|_?set)?(?![a-z])", re.I
)
_HELD_OUT = re.compile(
    r"(^|/)(test|val|valid|validation|eval)(-\d+-of-\d+[^/]*|\.[^/]*|/.*)$", re.I
)
_TABLE_LOGS = {
    "Delta": re.compile(r"/_delta_log(/|$)"),
    "Hudi": re.compile(r"/\.hoodie(/|$)"),
    "Iceberg": re.compile(r"/metadata/[^/]*\.metadata\.json$"),
}
_SNAPSHOT = re.compile(r"/snapshots/([0-9a-f]{40})/")


def is_about_the_data(path: str) -> bool:
    return bool(_ABOUT.search(path) or _TABLE_LOGS["Iceberg"].search(path))


def is_cache(path: str) -> bool:
    return bool(_CACHE.search(path))


def warnings_for(folder: str, data: Sequence[str], everything: Sequence[str]) -> Iterator[str]:
    """Why the `data` files of a folder may not be its training rows, each once.

    Both lists hold paths within the folder, and `everything` has hidden names too.
    """
    for kind, log in _TABLE_LOGS.items():
        if any(log.search(f"/{path}") for path in everything):
            yield (
                f"{folder} holds a table in the {kind} format. Its log is not read, so files that "
                "were removed or rewritten give their rows too; pass the list of its current files"
            )
    if len({found[1] for path in data if (found := _SNAPSHOT.search(f"{folder}/{path}"))}) > 1:
        yield f"{folder} is a cache with several revisions of a dataset; name one of its snapshots"
    splits = {path: _split_of(path) for path in data}
    train = [path for path, split in splits.items() if split == "train"]
    others = [path for path, split in splits.items() if split not in ("train", None)]
    is_named = len(set(splits.values())) > 1 and any(map(_HELD_OUT.search, others))
    if others and (train or is_named):
        way_out = f"read {folder}/{_glob_for(train)}" if train else "name the files to read"
        yield (
            f"{folder} holds several splits of a dataset, and all are read: {len(others):,} files "
            f"such as {others[0]} look like held-out data. For the training rows alone, {way_out}"
        )


def _split_of(path: str) -> str | None:
    names = [name.lower() for name in _SPLIT.findall(path)]
    return names[-1] if names else None


def _glob_for(paths: Sequence[str]) -> str:
    """A glob for files that each have the word "train" in their path."""
    words = [list(_SPLIT.finditer(path))[-1] for path in paths]
    starts = {word.string[: word.end(1)] for word in words}
    if len(starts) == 1:
        return f"{starts.pop()}*"
    spellings = {word[1] for word in words}
    return f"**/*{spellings.pop() if len(spellings) == 1 else '[Tt][Rr][Aa][Ii][Nn]'}*"
