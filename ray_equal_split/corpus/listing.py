"""Turns files, folders, globs and URLs into a sorted list of files."""

import json
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow.fs as pafs
from fsspec.utils import glob_translate

from . import folders
from .formats import ORDER, UNDECLARED, Declared, File, has_data_suffix
from .formats.choice import data_among, index_path, text_to_write
from .formats.storage import retried
from .urls import Place, resolve

_WILDCARD = re.compile(r"[*?[]")


class NoSuchFile(FileNotFoundError, ValueError):
    """A path names nothing that can be read."""

    pass


class Listing(NamedTuple):
    """The files that some paths name."""

    files: list[File]
    passed_over: list[File]  # In a folder, but in no format that can be read.


def list_files(
    paths: Sequence[str], filesystem: Any = None, declared: Declared = UNDECLARED
) -> Listing:
    """The files of each path in turn. Those of one folder or glob are in sorted order.

    It warns of a folder that seems to hold more than its training rows.
    """
    listing, doubts = find_files(paths, filesystem, declared)
    for text in doubts:
        warnings.warn(text, stacklevel=2)
    return listing


def find_files(
    paths: Sequence[str], filesystem: Any, declared: Declared, order: int = ORDER
) -> tuple[Listing, list[str]]:
    """`list_files` with its warnings as a list. Order 1 keeps the files that repeat others."""
    listers = [_Lister(place, declared, order) for place in resolve(paths, filesystem)]
    with ThreadPoolExecutor(16) as pool:
        found = list(pool.map(_Lister.listing, listers))
    files = [file for listing in found for file in listing.files]
    # A list of names may hold a `.bin` and its `.idx` too, which both stand for the same rows.
    named = {file.name for file in files}
    for file in [file for lister in listers for file in lister.named_by_index]:
        files += [] if file.name in named else [file]
        named.add(file.name)
    doubts = [text for lister in listers for text in lister.doubts]
    if order > 1 and (twins := _twins(files)):
        files = [file for file in files if file.name not in twins]
        name, same = next(iter(twins.items()))
        doubts.append(
            f"left out {len(twins):,} files that are links to others, such as {name}, which is "
            f"{same}; to see some files more often, make them a source and pass weights="
        )
    return Listing(files, [file for listing in found for file in listing.passed_over]), doubts


def check_distinct(files: Sequence[File]) -> None:
    for name, count in Counter(file.name for file in files).items():
        if count > 1:
            raise ValueError(
                f"{name} is listed {count} times, which would repeat its rows; to see some files "
                "more often, make them a source of their own and pass weights="
            )


def _twins(files: Sequence[File]) -> dict[str, str]:
    """For each file that is another one reached through a link, that one's name."""
    real = {file.name: os.path.realpath(file.path) for file in files if file.is_local}
    kept: dict[str, str] = {}
    for name in sorted(real, key=lambda name: (name != real[name], name)):
        kept.setdefault(real[name], name)
    return {name: kept[path] for name, path in real.items() if kept[path] != name}


class _Lister:
    """Lists one file, folder or glob.

    Attributes:
        doubts: What to warn of.
        named_by_index: Megatron's `.bin` files of which only the `.idx` was named.
    """

    def __init__(self, place: Place, declared: Declared, order: int) -> None:
        self.doubts: list[str] = []
        self.named_by_index: list[File] = []
        self._place, self._declared, self._order = place, declared, order
        self._seen: list[str] = []  # Every path that it came across, hidden ones too.

    def listing(self) -> Listing:
        path, name = self._place.path, self._place.name_of(self._place.path)
        info = self._info(path)
        if info.type == pafs.FileType.File:
            return self._chosen([info], [path])
        if info.type == pafs.FileType.Unknown:
            raise ValueError(f"{name}: a pipe or device cannot be read; save the data to a file")
        if info.type == pafs.FileType.Directory:
            root, infos = path, self._below(path, recursive=True)
        elif wildcard := _WILDCARD.search(path):
            root = path[: wildcard.start()].rpartition("/")[0]
            infos = self._matching(root)
        elif pair := [i for i in self._info([f"{path}.bin", f"{path}.idx"]) if i.is_file]:
            return self._chosen(pair, [info.path for info in pair])  # Megatron names a prefix.
        else:
            raise NoSuchFile(f"{name}: no such file or folder")
        infos = self._without_bookkeeping(infos)
        data = data_among([info.path for info in infos], self._declared)
        if not data:
            way_out = f". {text_to_write(name)}" if infos else ""
            raise NoSuchFile(f"{name}: found no Parquet, JSON, CSV, Arrow or token files{way_out}")
        within = [[path[len(root) + 1 :] for path in paths] for paths in (data, self._seen)]
        self.doubts += folders.warnings_for(self._place.name_of(root), *within)
        return self._chosen(infos, data)

    def _chosen(self, infos: list[pafs.FileInfo], data: list[str]) -> Listing:
        """The files with the paths in `data`, each with its index if it has one, and the others."""
        known, chosen, files, used = {info.path: info for info in infos}, set(data), [], set(data)

        def with_index(path: str) -> File:
            file, index = self._file(known.get(path) or self._info(path)), None
            if wanted := index_path(path, self._declared):
                info = known.get(wanted) or self._info(wanted)
                index = self._file(info) if info.is_file else None
                used.update([path, wanted, f"{path}.metadata", f"{path}.loss"])
            return replace(file, index=index)

        for path in data:
            if not (path.endswith(".idx") and index_path(path, self._declared)):
                files.append(with_index(path))
            elif (tokens := f"{path.removesuffix('.idx')}.bin") not in chosen:
                self.named_by_index.append(with_index(tokens))
        others = (info for info in infos if info.is_file and info.path not in used)
        return Listing(files, list(map(self._file, others)))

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
            self.doubts.append(f"{root} is a link back to {real}, and was not followed")
            return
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
                shown = self._place.name_of(folder)
                raise ValueError(
                    f"{shown} holds several splits of a dataset, which must not be mixed; name "
                    f"one of its folders, such as {shown}/train"
                )
            if name == "state.json" and f"{folder}/dataset_info.json" in by_path:
                entries = json.loads(self._file(info).loaded().content or b"")["_data_files"]
                data = [f"{folder}/{entry['filename']}" for entry in entries]
                if missing := [path for path in data if path not in by_path]:
                    shown = self._place.name_of(missing[0])
                    raise NoSuchFile(f"{shown}: no such file, but {name} lists it")
                inside = {path for path in by_path if path.rpartition("/")[0] == folder}
                for other in inside - set(data):
                    del by_path[other]
        if self._order == 1:
            return list(by_path.values())
        rows = [path for path in by_path if not folders.is_about_the_data(path)]
        caches = set(filter(folders.is_cache, rows))
        if caches and any(has_data_suffix(path) for path in set(rows) - caches):
            self.doubts.append(
                f"left out {len(caches):,} files that the datasets library has cached, such as "
                f"{self._place.name_of(min(caches))}; to read them, name them"
            )
            rows = [path for path in rows if path not in caches]
        return [by_path[path] for path in rows]
