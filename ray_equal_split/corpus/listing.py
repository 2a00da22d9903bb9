"""Turns files, folders, globs and URLs into a sorted list of files."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import pyarrow.fs as pafs

from .formats import File, has_data_suffix

_WILDCARD = re.compile(r"[*?[]")


class NoSuchFile(FileNotFoundError, ValueError):
    pass


class Listing(NamedTuple):
    files: list[File]
    passed_over: list[File]  # In a folder, but in no format that can be read.


class _Place(NamedTuple):
    filesystem: pafs.FileSystem
    path: str
    scheme: str  # With its "://", for messages and provenance.

    def file(self, info: pafs.FileInfo) -> File:
        if info.type != pafs.FileType.File:
            raise NoSuchFile(f"{self.scheme}{info.path}: no such file, or a broken link")
        return File(self.filesystem, info.path, self.scheme + info.path, info.size, info.mtime_ns)


def list_files(paths: Sequence[str], filesystem: Any = None) -> Listing:
    """The files of each path in turn. Those of one folder or glob are in sorted order."""
    places = _resolve(paths, filesystem)
    with ThreadPoolExecutor(16) as pool:
        found = list(pool.map(_list, places))
    files = [file for listing in found for file in listing.files]
    return Listing(files, [file for listing in found for file in listing.passed_over])


def check_distinct(files: Sequence[File]) -> None:
    for name, count in Counter(file.name for file in files).items():
        if count > 1:
            raise ValueError(
                f"{name} is listed {count} times, which would repeat its rows; to see some files "
                "more often, make them a source of their own and pass weights="
            )


def location(path: str, filesystem: Any) -> str:
    """`path` as a state may store it: absolute, and without credentials."""
    if "://" in path:
        return re.sub(r"://[^/]*@", "://", path, count=1)
    return path if filesystem else os.path.abspath(os.path.expanduser(path))


def _resolve(paths: Sequence[str], given: Any) -> list[_Place]:
    if given is not None and not isinstance(given, pafs.FileSystem):
        if not hasattr(given, "ls"):
            raise TypeError(f"filesystem must be one of Arrow's or fsspec's, not {given!r}")
        given = pafs.PyFileSystem(pafs.FSSpecHandler(given))
    local, remote, places = pafs.LocalFileSystem(), {}, []
    for path in paths:
        scheme, separator, rest = path.rpartition("://")
        if given is not None:
            places.append(_Place(given, rest.rstrip("/"), scheme + separator))
        elif scheme in ("", "file"):
            places.append(_Place(local, location(rest, None).replace(os.sep, "/"), ""))
        else:
            url = urlsplit(path)
            if (server := (scheme, url.netloc, url.query)) not in remote:
                opened, root = _open_url(path)  # Once for each server: it may ask for a region.
                remote[server] = opened, root.rstrip("/").removesuffix(url.path.rstrip("/"))
            opened, root = remote[server]
            shown = "" if "://" in root else f"{scheme}://"
            places.append(_Place(opened, root + url.path.rstrip("/"), shown))
    return places


def _open_url(url: str) -> tuple[pafs.FileSystem, str]:
    """The file system of a URL, and the URL's path in it."""
    parts = urlsplit(url)
    if parts.scheme in ("s3", "gs", "gcs", "hdfs", "viewfs", "abfs", "abfss"):
        filesystem, root = pafs.FileSystem.from_uri(parts._replace(path="").geturl())
        return filesystem, root.rstrip("/") + parts.path
    import fsspec

    try:
        other, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise ValueError(f"cannot open {url}: {error}; pass filesystem=") from error
    return pafs.PyFileSystem(pafs.FSSpecHandler(other)), path


def _list(place: _Place) -> Listing:
    info, name = place.filesystem.get_file_info(place.path), place.scheme + place.path
    if info.type == pafs.FileType.File:
        return Listing([place.file(info)], [])
    if info.type == pafs.FileType.Unknown:
        raise ValueError(f"{name}: a pipe or device cannot be read; save the data to a file")
    if info.type == pafs.FileType.Directory:
        root, infos = place.path, _below(place, place.path, recursive=True)
    elif wildcard := _WILDCARD.search(place.path):
        root = place.path[: wildcard.start()].rpartition("/")[0]
        infos = _matching(place, root)
    else:
        raise NoSuchFile(f"{name}: no such file or folder")
    infos = _without_bookkeeping(place, infos)
    files = [place.file(info) for info in infos if has_data_suffix(info.path)]
    if not files:
        raise NoSuchFile(f"{name}: found no Parquet, JSON, CSV or Arrow files")
    others = (info for info in infos if not has_data_suffix(info.path))
    return Listing(files, [place.file(i) for i in others if i.type == pafs.FileType.File])


def _below(place: _Place, root: str, recursive: bool) -> list[pafs.FileInfo]:
    """What lies in `root`, sorted, without folders if `recursive`, and without hidden names."""
    if isinstance(place.filesystem, pafs.LocalFileSystem):
        # Arrow would pass over a broken link.
        found = place.filesystem.get_file_info(list(_walk(root, recursive)))
    else:
        selector = pafs.FileSelector(root, allow_not_found=True, recursive=recursive)
        found = place.filesystem.get_file_info(selector)
    return [
        info
        for info in sorted(found, key=lambda info: info.path)
        if not (recursive and info.type == pafs.FileType.Directory)
        and not re.search(r"/[._]", info.path.removeprefix(root))
    ]


def _walk(root: str, recursive: bool) -> Iterator[str]:
    for entry in list(os.scandir(root or "/")) if os.path.isdir(root or "/") else ():
        yield f"{root}/{entry.name}"
        if recursive and entry.is_dir() and entry.name[0] not in "._":
            yield from _walk(f"{root}/{entry.name}", recursive)


def _matching(place: _Place, root: str) -> list[pafs.FileInfo]:
    """The files that a glob matches, and those in the folders that it matches."""
    from fsspec.utils import glob_translate

    matches = re.compile(glob_translate(place.path)).match
    found: dict[str, pafs.FileInfo] = {}
    for info in _below(
        place, root, recursive=bool(re.search(r"/|\*\*", place.path[len(root) + 1 :]))
    ):
        parents = (info.path[: slash.start()] for slash in re.finditer("/", info.path))
        if matches(info.path) or any(map(matches, parents)):
            is_folder = info.type == pafs.FileType.Directory
            found |= {i.path: i for i in (_below(place, info.path, True) if is_folder else [info])}
    return [found[path] for path in sorted(found)]


def _without_bookkeeping(place: _Place, infos: list[pafs.FileInfo]) -> list[pafs.FileInfo]:
    """Of a folder from `datasets`' `save_to_disk`, keep only the files that it lists as data."""
    by_path = {info.path: info for info in infos}
    for path in list(by_path):
        folder, _, name = path.rpartition("/")
        if name == "dataset_dict.json":
            raise ValueError(
                f"{place.scheme}{folder} holds several splits of a dataset, which must not be "
                f"mixed; name one of its folders, such as {place.scheme}{folder}/train"
            )
        if name == "state.json" and f"{folder}/dataset_info.json" in by_path:
            with place.filesystem.open_input_stream(path) as stream:
                entries = json.loads(stream.read())["_data_files"]
            data = [f"{folder}/{entry['filename']}" for entry in entries]
            if missing := [path for path in data if path not in by_path]:
                raise NoSuchFile(f"{place.scheme}{missing[0]}: no such file, but {path} lists it")
            inside = {path for path in by_path if path.rpartition("/")[0] == folder}
            for other in inside - set(data):
                del by_path[other]
    return list(by_path.values())
