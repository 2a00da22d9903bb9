"""From a path or URL to a file system and a path in it. Arrow and fsspec do the parsing."""

import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode
from urllib.request import url2pathname

import pyarrow.fs as pafs
from fsspec.core import split_protocol, url_to_fs

from .stores import PATIENCE_S, QUERY, FsspecHandler, fsspec_behind, retried, without_secrets

_ARROWS_OWN = ("s3", "gs", "gcs", "hdfs", "viewfs", "abfs", "abfss")
_NO_SECRETS = ("endpoint_override", "region", "scheme", "anonymous")  # Of Arrow's URL options.
_SERVER = re.compile(r"(?:[^/@:]*:(?!\d+/)[^@]*@)?[^/]*")  # A key may hold a slash.


class Location(NamedTuple):
    """A path, and the file system in which it lies."""

    filesystem: pafs.FileSystem
    path: str
    scheme: str  # With its "://", if paths in this file system lack it.

    def name_of(self, path: str) -> str:
        """A path of this file system as messages and provenance give it."""
        name = self.scheme + path
        return without_secrets(name) if "://" in name else name


def location(path: str, filesystem: Any = None) -> str:
    """`path` as a state may store it: absolute, and without secrets."""
    if "://" not in path:
        return path if filesystem else os.path.abspath(os.path.expanduser(path))
    query = QUERY.search(path)
    options = [each for each in parse_qsl(query[0][1:]) if each[0] in _NO_SECRETS] if query else []
    return without_secrets(path) + (f"?{urlencode(options)}" if options else "")


def resolve(paths: Sequence[str], given: Any) -> list[Location]:
    """Where each path lies: in the `given` file system, or else in the one that it names."""
    if not (given is None or isinstance(given, pafs.FileSystem) or hasattr(given, "ls")):
        raise TypeError(f"filesystem must be one of Arrow's or fsspec's, not {given!r}")
    servers: dict[str, Any] = {}  # Each is opened once, since that may ask it for a region.
    return [_resolve(path, given, servers) for path in paths]


def _resolve(url: str, given: Any, servers: dict[str, Any]) -> Location:
    protocol, rest = split_protocol(url)
    if isinstance(given, pafs.FileSystem):
        if store := fsspec_behind(given):
            given = _wrapped(store, servers)
        return Location(given, rest.rstrip("/"), f"{protocol}://" if protocol else "")
    if given is not None:
        return _in_fsspec(given, given._strip_protocol(url), protocol, servers)
    if protocol in (None, "file"):
        path = url2pathname(rest) if protocol and not os.path.exists(rest) else rest
        return Location(pafs.LocalFileSystem(), location(path).replace(os.sep, "/"), "")
    if protocol in _ARROWS_OWN:
        return _in_arrow(protocol, rest, servers)
    try:
        store, path = url_to_fs(url)
    except (ImportError, ValueError) as error:
        cause = without_secrets(f"cannot open {url}: {error}")
    else:
        return _in_fsspec(store, path, protocol, servers)
    raise ValueError(f"{cause}; pass filesystem=")


def _in_arrow(protocol: str, rest: str, servers: dict[str, Any]) -> Location:
    """Arrow gets only the server and its options. In a key, "#", "?" and "%" mean themselves."""
    query = "".join(QUERY.findall(rest))
    rest = rest.removesuffix(query)
    if protocol in ("gs", "gcs") and "retry_limit_seconds" not in query:  # Arrow's is 15 minutes.
        query += f"{'&' if query else '?'}retry_limit_seconds={PATIENCE_S / 4:g}"
    authority = _SERVER.match(rest)[0]  # type: ignore[index]
    user, at, host = authority.rpartition("@")
    server = f"{protocol}://{user.replace('/', '%2F')}{at}{host}{query}"
    if server not in servers:
        servers[server] = retried(without_secrets(server), lambda: pafs.FileSystem.from_uri(server))
    filesystem, root = servers[server]
    path = root.rstrip("/") + rest[len(authority) :].rstrip("/")
    # Where the host is an Azure account, the path begins with the container.
    return Location(filesystem, path.lstrip("/") if "abfs" in protocol else path, f"{protocol}://")


def _in_fsspec(store: Any, path: str, protocol: str | None, servers: dict[str, Any]) -> Location:
    filesystem = _wrapped(store, servers)
    if "hf" in store.protocol and hasattr(store, "resolve_path"):
        path = _at_one_commit(store, path, servers)
    scheme = f"{protocol}://" if protocol and "://" not in path else ""
    return Location(filesystem, path.rstrip("/"), scheme)


def _wrapped(store: Any, servers: dict[str, Any]) -> pafs.FileSystem:
    store.invalidate_cache()  # An earlier listing in this process may be out of date.
    return servers.setdefault(str(id(store)), pafs.PyFileSystem(FsspecHandler(store)))


def _at_one_commit(hub: Any, path: str, commits: dict[str, Any]) -> str:
    """A path on the Hugging Face Hub at today's commit, so that a push does not change a job."""
    from huggingface_hub import HfApi

    found = retried(f"hf://{path}", lambda: hub.resolve_path(path))
    if not hasattr(found, "repo_id"):  # A bucket has no commits.
        return path
    repository = ("" if found.repo_type == "model" else f"{found.repo_type}s/") + found.repo_id
    if (key := f"hf://{repository}@{found.revision}") not in commits:
        api = HfApi(endpoint=hub.endpoint, token=hub.token)
        where = {"repo_type": found.repo_type, "revision": found.revision}
        commits[key] = retried(key, lambda: api.repo_info(found.repo_id, **where).sha)
    return f"{repository}@{commits[key]}/{found.path_in_repo}"
