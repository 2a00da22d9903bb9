"""Decides from their names which files of a folder hold its training rows. It does no I/O.

Each file counts as data, unless it is known to describe the data, as a README does. If every data
file names its split, only the training split is read. The files must be of one format, and must not
hold the same rows twice. Otherwise the user has to choose, with a glob or a list.
"""

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fsspec.utils import glob_translate

from .file import Declared
from .names import (
    COMPRESSED,
    FLAT_SUFFIXES,
    FORMATS,
    SUFFIXES,
    index_path,
    label_paths,
    suffix_of,
    text_to_write,
)

_INDEXED_SUFFIXES = (*FORMATS["megatron"], *FORMATS["datatrove"])
_KNOWN_SUFFIXES = {*SUFFIXES, *_INDEXED_SUFFIXES, *FLAT_SUFFIXES}
_PAPER = re.compile(
    r"(readme|licen[cs]e|copying|copyright|notice|citation|changelog|contributing|authors|terms"
    r"|datasheet|dataset_card|requirements|makefile|checksums?|(md5|sha\d*)sums?)([-_.].*)?"
    r"|.*\.(md5|sha\d*|crc|sig|asc)",
    re.I,
)
_TOOL = re.compile(
    r"(\.(py|pyc|sh|ipynb|ya?ml|toml|cfg|ini|lock|log|jinja|cff|bib|pdf|png|jpe?g|gif|svg|webp)"
    r"|(^|/)(blobs/[0-9a-f]{40,64}|refs/[^/]+|thumbs\.db))$",
    re.I,
)
# What `datasets` and Iceberg write about a table, and what Megatron and GPT-NeoX about a shuffle.
_ABOUT = re.compile(r"/dataset_infos?\.json$|/metadata/[^/]*\.metadata\.json$")
_SHUFFLE = re.compile(r"_indexmap_|(^|/)index-cache/|Dataset-[^/]*(_index\.npy|description\.txt)$")
_CACHE = re.compile(r"/cache-[0-9a-f]{8,}(_\d+_of_\d+)?\.arrow$")  # Of the rows, by `datasets`.
_LABELS = re.compile(r"(?<![a-z])(label|mask)s?(?![a-z])[^/]*\.(bin|npy)$", re.I)
_SPLIT = re.compile(
    r"(?<![a-z])(train|test|val|valid|validation|dev|eval|held_?out|holdout)"
    r"(?:ing|uation|_?set)?(?![a-z])",
    re.I,
)
_DEV_AS_A_WORD = re.compile(r"dev(?=[-_ ][a-z])", re.I)  # As in "dev-tools".
# As the Hub names shards. The split may have any name, such as "train_sft".
_SHARD = re.compile(r"(?:^|/)data/(\w+)-\d{5}-of-\d{5}[^/]*$")
_SET_ASIDE = re.compile(r"(^|/)(removed|excluded|filtered_out|discarded)[^/]*/", re.I)
_RECORDS = re.compile(
    r"(^|/)((logs?|completions)/|(manifest|executor|stats|index|config|schema|metadata)\.jsonl?$)",
    re.I,
)
_TABLE_LOGS = {
    "Delta": re.compile(r"/_delta_log(/|$)"),
    "Hudi": re.compile(r"/\.hoodie(/|$)"),
    "Iceberg": re.compile(r"/metadata/[^/]*\.metadata\.json$"),
}
_SNAPSHOT = re.compile(r"(?:^|/)snapshots/([0-9a-f]{40})/")

Key = Callable[[str], Any]


def split_of(name: str) -> str:
    """The split that a path or a value names. It is "train" if it names none."""
    return ["train", *_SPLIT.findall(name)][-1].lower()


def may_be_data(path: str, declared: Declared) -> bool:
    """Whether an empty file of this name counts. An empty note leaves no doubt."""
    return suffix_of(path) in _KNOWN_SUFFIXES or bool(declared.format) or declared.is_flat


def without_records(paths: Sequence[str]) -> list[str]:
    """The paths, less the tables in which other tools describe or cache the rows."""
    rows = [path for path in paths if not _ABOUT.search(path)]
    own = [path for path in rows if not _CACHE.search(path)]
    return own if any(suffix_of(path) in SUFFIXES for path in own) else rows


def data_among(
    folder: str,
    paths: Sequence[str],
    seen: Sequence[str],
    declared: Declared,
    is_glob: bool,
    verdicts: Mapping[str, bool],
) -> list[str]:
    """Those of the `paths` in a folder that hold its rows. `seen` has hidden names too.

    What a glob has matched is taken as it stands, unless it mixes tables and tokens. The
    `verdicts` say of some paths whether a dataset card names them for training.
    """
    files = [path for path in _without_papers(paths, declared, is_glob) if verdicts.get(path, True)]
    data = _of_one_kind(files, declared)
    others = sorted(set(files) - set(data))
    if declared.format or declared.is_flat:  # Then other formats are left out on purpose.
        others = [
            p for p in others if suffix_of(p) not in (*_KNOWN_SUFFIXES, ".txt") or _is_labels(p)
        ]
    if is_glob and data and not any(suffix_of(path) in _KNOWN_SUFFIXES for path in others):
        return sorted([*data, *others])
    if not data:
        return []
    split = _split_key(data, verdicts)
    if not is_glob and all(verdicts.get(path) or _named_split(path) for path in data):
        data = [path for path in data if not split(path)[0]] or data
    causes, wanted = [], data
    if others:
        causes.append(f"files of another kind too, such as {others[0]} beside {data[0]}")
    for cause, key in () if is_glob else _doubts(data, split):
        first = min(map(key, wanted))
        if other := next((path for path in wanted if key(path) != first), None):
            wanted = [path for path in wanted if key(path) == first]
            causes.append(f"{cause}, such as {other} beside {wanted[0]}")
    for kind, log in () if is_glob else _TABLE_LOGS.items():
        if any(log.search(f"/{path}") for path in seen):
            raise ValueError(
                f"{folder} holds a table in the {kind} format, whose log says which of its files "
                f"were removed or rewritten. Pass the list of its current files, which {kind}'s "
                "own library gives. If no file was ever removed or rewritten, pass "
                f"{naming(folder, data, paths)}"
            )
    if causes:
        more = f". The others are {naming(folder, others, paths)}" if others else ""
        for name in sorted({split(path)[-1] for path in data} - {split(wanted[0])[-1]})[:8]:
            own = [path for path in data if split(path)[-1] == name]
            more += f". The split {name!r} is {naming(folder, own, paths)}"
        if others and suffix_of(others[0]) == ".txt":
            more += f". {text_to_write(f'{folder}/{others[0]}')}"
        raise refusal(folder, ", and ".join(causes), wanted, data, paths, more)
    return data


def refusal(
    folder: str,
    cause: str,
    wanted: Sequence[str],
    data: Sequence[str],
    paths: Sequence[str],
    more: str = "",
) -> ValueError:
    """The error for a folder of whose `data` only some may be `wanted`."""
    if len(wanted) < len(data):
        more = f". To train on both, pass {naming(folder, data, paths)}{more}"
    return ValueError(
        f"{folder} holds {cause}. A glob or a list says which to read: pass "
        f"{naming(folder, wanted, paths)}{more}"
    )


def naming(folder: str, wanted: Sequence[str], paths: Sequence[str]) -> str:
    """As Python, a glob or a list that names the `wanted` ones of the `paths` in a folder."""
    endings = sorted({glob.escape(_ending(path)) for path in wanted})
    start = glob.escape(os.path.commonprefix(list(wanted)))  # noqa: RUF071 (a glob's start)
    if len(wanted) == 1:
        return repr(f"{folder}/{wanted[0]}")
    for stem in ("**/*", f"{start}*", f"{start}*/**/*", "**/*train*", "**/*train*/**/*"):
        globs = [stem + ending for ending in endings]
        matches = re.compile("|".join(map(glob_translate, globs))).match
        if list(filter(matches, paths)) == list(wanted):
            names = [f"{glob.escape(folder)}/{each}" for each in globs]
            return repr(names[0] if len(names) == 1 else names)
    return repr([f"{folder}/{path}" for path in wanted])


def _ending(path: str) -> str:
    """A file's suffix as it is spelled, with that of its compression."""
    stem, last = os.path.splitext(path)
    return os.path.splitext(stem)[1] + last if last.lower() in COMPRESSED else last


def _without_papers(paths: Sequence[str], declared: Declared, is_glob: bool) -> list[str]:
    if declared.format in ("text", "lines"):  # Then a script, or a README further down, is data.
        return [p for p in paths if is_glob or "/" in p or not _PAPER.fullmatch(p)]
    companions, caches = set[str | None](), list[str]()
    for path in paths:
        index = index_path(path, declared._replace(dtype=None, end_token=None, start_token=None))
        companions.update([index, f"{path}.metadata", *label_paths(path)])
        companions.update(index_path(labels, declared) for labels in label_paths(path))
        caches += [f"{path.removesuffix('.idx')}/cache/"] * path.endswith(".idx")

    def is_paper(path: str) -> bool:
        if path.endswith(".idx") and f"{path.removesuffix('.idx')}.bin" not in present:
            return False  # It stands for its tokens.
        if path in companions or _SHUFFLE.search(path):
            return True
        if "/cache/" in path and path.startswith(tuple(caches)):
            return True
        is_named = _PAPER.fullmatch(path.rpartition("/")[2]) or _TOOL.search(path)
        return bool(is_named) and suffix_of(path) not in _KNOWN_SUFFIXES

    present = set(paths)
    return [path for path in paths if not is_paper(path)]


def _of_one_kind(files: list[str], declared: Declared) -> list[str]:
    """The files with a suffix of the declared format, or all if none has one. Else tables first."""
    kinds: list[Sequence[str] | set[str]] = [SUFFIXES, _INDEXED_SUFFIXES, FLAT_SUFFIXES]
    if declared.is_flat or declared.format:
        kinds = [FORMATS[declared.format] if declared.format else FLAT_SUFFIXES]
    for suffixes in kinds:
        if found := [p for p in files if suffix_of(p) in suffixes and not _is_labels(p)]:
            return found
    return files if len(kinds) == 1 else []


def _is_labels(path: str) -> bool:
    return bool(_LABELS.search(path))


def _named_split(path: str) -> str:
    shard = _SHARD.search(path)
    return shard[1] if shard else ["", *_SPLIT.findall(path)][-1].lower()


def _split_key(data: list[str], verdicts: Mapping[str, bool]) -> Key:
    """For a path: whether it is for evaluation, whether its split is not "train", and that name.

    A shard of an unknown split, such as "data/extra-*", may be meant for training too.
    """
    names_train = any("train" in map(str.lower, _SPLIT.findall(path)) for path in data)

    def split(path: str) -> tuple[bool, bool, str]:
        named = _named_split(path if names_train else _DEV_AS_A_WORD.sub("", path))
        name = "train" if verdicts.get(path) else named or "train"
        return split_of(name) != "train", name != "train", name

    return split


def _doubts(data: list[str], split: Key) -> Iterator[tuple[str, Key]]:
    """What a folder may hold several of, and a key whose least value marks the one to advise."""
    yield "several revisions of a dataset", lambda path: _SNAPSHOT.findall(path)[-1:]
    yield "rows that a filter has removed", lambda path: bool(_SET_ASIDE.search(path))
    yield "files that seem to describe the data", lambda path: bool(_RECORDS.search(path))
    yield "several splits of a dataset", split
    endings: dict[str, str] = {}
    for path in data:
        endings.setdefault(_stem(path), _ending(path))
    yield "the same name in two formats", lambda path: _ending(path) != endings[_stem(path)]


def _stem(path: str) -> str:
    return path.removesuffix(_ending(path))
