"""Turns files, folders, globs and URLs into a sorted list of files."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from typing import Any

import pyarrow.fs as pafs
from fsspec.utils import glob_translate

from ..rules import NEWEST, Rules
from . import cards, folders
from .file import UNDECLARED, Declared, File
from .names import index_path, label_paths, text_to_write
from .stores import retried
from .urls import Location, resolve

_WILDCARD = re.compile(r"[*?[]")


class NoSuchFile(FileNotFoundError, ValueError):
    """A path names nothing that can be read."""


def list_files(
    paths: Sequence[str],
    filesystem: Any = None,
    declared: Declared = UNDECLARED,
    rules: Rules = NEWEST,
) -> list[File]:
    """The files of each path in turn. Those of one folder or glob are in sorted order.

    A folder that may hold more than its training rows is refused.
    """
    listers = [_Lister(place, declared, rules) for place in resolve(paths, filesystem)]
    with ThreadPoolExecutor(16) as pool:
        files = list(chain(*pool.map(_Lister.listing, listers)))
    # A list of names may hold a `.bin` and its `.idx` too, which both stand for the same rows.
    named = {file.path for file in files}
    for file in [file for lister in listers for file in lister.named_by_index]:
        files += [] if file.path in named else [file]
        named.add(file.path)
    left_out = {companion.path for file in files for companion in file.companions}
    left_out |= _twins(files) if rules.drops_copies else set()
    largest = max(file.size for file in files)
    files = [replace(f, is_largest=f.size == largest) for f in files if f.path not in left_out]
    return _told_apart(files)


def check_distinct(files: Sequence[File]) -> None:
    for name, count in Counter(file.name for file in files).items():
        if count > 1:
            raise ValueError(
                f"{name} is listed {count} times, which would repeat its rows; to see some files "
                "more often, make them a source of their own and pass weights="
            )


def _twins(files: Sequence[File]) -> set[str]:
    """The paths that lead through a link to a file that another path names too."""
    real = {file.path: os.path.realpath(file.path) for file in files if file.is_local}
    kept: dict[str, str] = {}
    for path in sorted(real, key=lambda path: (path != real[path], path)):
        kept.setdefault(real[path], path)
    return set(real) - set(kept.values())


def _told_apart(files: list[File]) -> list[File]:
    """Names hold no query, so those of URLs that differ only there get a number."""
    paths = defaultdict[str, dict[str, int]](dict)
    for file in files:
        paths[file.name].setdefault(file.path, len(paths[file.name]) + 1)

    def numbered(file: File) -> File:
        folder, _, name = file.name.rpartition("/")
        return replace(file, name=f"{folder}/({paths[file.name][file.path]}) {name}", folder=folder)

    return [numbered(file) if len(paths[file.name]) > 1 else file for file in files]


def _within(root: str, path: str) -> str:
    """Some stores put a slash before the paths that they list."""
    return path.lstrip("/")[len(root.lstrip("/")) :].lstrip("/")


class _Lister:
    """Lists one file, folder or glob.

    Attributes:
        named_by_index: Megatron's `.bin` files of which only the `.idx` was named.
    """

    def __init__(self, place: Location, declared: Declared, rules: Rules) -> None:
        self.named_by_index: list[File] = []
        self._place, self._declared, self._rules = place, declared, rules
        self._seen: list[str] = []  # Every path that it came across, hidden ones too.

    def listing(self) -> list[File]:
        path, name = self._place.path, self._place.name_of(self._place.path)
        info = self._info(path)
        if info.type == pafs.FileType.File:
            return self._chosen([info], [path])
        if info.type == pafs.FileType.Unknown:
            raise ValueError(f"{name}: a pipe or device cannot be read; save the data to a file")
        is_folder = info.type == pafs.FileType.Directory
        if is_folder:
            root, infos = path, self._below(path, recursive=True)
        elif wildcard := _WILDCARD.search(path):
            root = path[: wildcard.start()].rpartition("/")[0]
            infos = self._matching(root)
        else:
            root, infos = path, []
        # Megatron names a prefix, and keeps its cache in a folder of that name.
        is_prefix = root == path and all(i.path.startswith(f"{path}/cache/") for i in infos)
        pair = self._info([f"{path}.bin", f"{path}.idx"]) if is_prefix else []
        if pair := [info for info in pair if info.is_file]:
            return self._chosen(pair, [info.path for info in pair])
        if root == path and not is_folder:
            raise NoSuchFile(f"{name}: no such file or folder")

        infos = self._without_bookkeeping(infos)
        folder = self._place.name_of(root)
        paths = {
            _within(root, info.path): info.path
            for info in infos
            if info.size != 0 or folders.may_be_data(info.path, self._declared)
        }
        seen = [_within(root, path) for path in self._seen]
        has_cards = is_folder and self._declared.format not in ("text", "lines")
        verdicts = self._by_cards(root, infos, list(paths)) if has_cards else {}
        how = self._declared, not is_folder, verdicts
        data = folders.data_among(folder, list(paths), seen, *how)
        if not data:
            way_out = f". {text_to_write(name)}" if infos else ""
            raise NoSuchFile(f"{name}: found no Parquet, JSON, CSV, Arrow or token files{way_out}")
        return self._chosen(infos, [paths[path] for path in data], folder * is_folder)

    def _by_cards(self, root: str, infos: list[pafs.FileInfo], paths: list[str]) -> dict[str, bool]:
        """For each path that a dataset card decides on, whether it is for training."""
        verdicts: dict[str, bool] = {}
        for info in infos:
            base, _, name = f"/{_within(root, info.path)}".rpartition("/")
            if name != cards.CARD or not 0 < (info.size or 0) <= cards.MOST_CARD_BYTES:
                continue
            text = (self._file(info).loaded().content or b"").decode("utf-8-sig", "replace")
            below = (path for path in paths if f"/{path}".startswith(f"{base}/"))
            inside = {path[len(base) :]: path for path in below}
            folder = self._place.name_of(root + base)
            if choice := cards.training_files(text, folder, list(inside)):
                files = set(choice.files)
                decided = (own for own in inside if choice.is_one_split or own not in files)
                verdicts |= {inside[own]: own in files for own in decided}
        return verdicts

    def _chosen(self, infos: list[pafs.FileInfo], data: list[str], folder: str = "") -> list[File]:
        """The files with the paths in `data`, each with its companions."""
        known, chosen, files = {info.path: info for info in infos}, set(data), []

        def first_of(paths: Sequence[str | None]) -> File | None:
            asked = (path for path in paths if path and (path in known or not folder))
            found = (known.get(path) or self._info(path) for path in asked)
            return next((self._file(info) for info in found if info.is_file), None)

        def with_companions(path: str) -> File:
            file = self._file(known.get(path) or self._info(path))
            index = first_of([index_path(path, self._declared)])
            labels = first_of(label_paths(path))
            return replace(file, index=index, labels=labels, folder=folder)

        for path in data:
            if not (path.endswith(".idx") and index_path(path, self._declared)):
                files.append(with_companions(path))
            elif (tokens := f"{path.removesuffix('.idx')}.bin") not in chosen:
                self.named_by_index.append(with_companions(tokens))
        return files

    def _info(self, wanted: Any) -> Any:
        name = self._place.name_of(self._place.path)
        return retried(name, lambda: self._place.filesystem.get_file_info(wanted))

    def _file(self, info: pafs.FileInfo) -> File:
        name = self._place.name_of(info.path)
        if info.type != pafs.FileType.File:
            raise NoSuchFile(f"{name}: no such file, or a broken link")
        where = self._place.filesystem, info.path, name
        return File(*where, info.size, info.mtime_ns, declared=self._declared)

    def _below(self, root: str, recursive: bool) -> list[pafs.FileInfo]:
        """What lies in `root`, sorted, without folders if `recursive`, and without hidden names."""
        if isinstance(self._place.filesystem, pafs.LocalFileSystem):
            # Arrow would pass over a broken link.
            found = self._info(retried(root, lambda: list(self._walk(root, recursive, ()))))
        else:
            found = self._info(pafs.FileSelector(root, allow_not_found=True, recursive=recursive))
        self._seen += (info.path for info in found)
        return [
            info
            for info in sorted(found, key=lambda info: info.path)
            if not (recursive and info.type == pafs.FileType.Directory)
            and not re.search(r"/[._]", info.path.removeprefix(root))
        ]

    def _walk(self, root: str, recursive: bool, parents: tuple[str, ...]) -> Iterator[str]:
        real = os.path.realpath(root or "/")
        if parents and any(f"{parent}/".startswith(f"{real.rstrip('/')}/") for parent in parents):
            return  # A link back to a folder above.
        for entry in list(os.scandir(real)) if os.path.isdir(real) else ():
            yield f"{root}/{entry.name}"
            if recursive and entry.is_dir() and entry.name[0] not in "._":
                yield from self._walk(f"{root}/{entry.name}", recursive, (*parents, real))

    def _matching(self, root: str) -> list[pafs.FileInfo]:
        """The files that a glob matches, and those in the folders that it matches."""
        glob = self._place.path
        matches = re.compile(glob_translate(glob)).match
        found: dict[str, pafs.FileInfo] = {}
        for info in self._below(root, recursive=bool(re.search(r"/|\*\*", glob[len(root) + 1 :]))):
            parents = (info.path[: slash.start()] for slash in re.finditer("/", info.path))
            if matches(info.path) or any(map(matches, parents)):
                is_folder = info.type == pafs.FileType.Directory
                found |= {
                    i.path: i for i in (self._below(info.path, True) if is_folder else [info])
                }
        return [found[path] for path in sorted(found)]

    def _without_bookkeeping(self, infos: list[pafs.FileInfo]) -> list[pafs.FileInfo]:
        """Leave out what `datasets` keeps beside its rows."""
        by_path = {info.path: info for info in infos}
        for info in infos:
            folder, _, name = info.path.rpartition("/")
            if name == "dataset_dict.json":
                splits = json.loads(self._file(info).loaded().content or b"")["splits"]
                if len(splits) > 1 and "train" not in splits:
                    shown = self._place.name_of(folder)
                    raise ValueError(
                        f"{shown} holds several splits of a dataset, and none is called 'train'; "
                        + " or ".join(f"pass {f'{shown}/{split}'!r}" for split in splits)
                    )
                others = tuple(f"{folder}/{s}/" for s in splits if s != "train" and splits[1:])
                by_path = {p: i for p, i in by_path.items() if not p.startswith(others)}
                del by_path[info.path]
            if name == "state.json" and f"{folder}/dataset_info.json" in by_path:
                entries = json.loads(self._file(info).loaded().content or b"")["_data_files"]
                data = [f"{folder}/{entry['filename']}" for entry in entries]
                if missing := [path for path in data if path not in by_path]:
                    shown = self._place.name_of(missing[0])
                    raise NoSuchFile(f"{shown}: no such file, but {name} lists it")
                inside = {path for path in by_path if path.rpartition("/")[0] == folder}
                for other in inside - set(data):
                    del by_path[other]
        paths = folders.without_records(list(by_path)) if self._rules.drops_copies else by_path
        return [by_path[path] for path in paths]
