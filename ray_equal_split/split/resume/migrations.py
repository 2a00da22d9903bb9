"""Checks a stored state of any version, and gives its content in today's form."""

import copy
import json
from collections.abc import Mapping
from typing import Any

from ..._common.chance import hex_digest
from ..errors import StateError

VERSION = 4
_IN_1 = ("epoch", "layout", "rows", "earlier", "frontier", "pending", "fingerprint", "total")
_KEYS = {  # Those that the checksum covers.
    1: ("version", *_IN_1),
    2: ("version", *_IN_1, "files", "blocks", "seek"),
    3: (*_IN_1, "files", "blocks", "seek", "lengths"),
    4: (*_IN_1, "files", "blocks", "seek", "lengths"),
}
_OPTIONAL = ("witness", "settings", "run")  # From version 4 on. The checksum covers these too.


def content_of(saved: Any) -> dict[str, Any]:
    if not isinstance(saved, Mapping):
        raise StateError(f"a state is the dict from state_dict(), not a {type(saved).__name__}")
    version = saved.get("version")
    if type(version) is not int or version < 1:
        raise StateError(f"the state is damaged, or not a split's: its version is {version!r}")
    if version > VERSION:
        raise StateError(
            f"the state has version {version}, and this ray_equal_split reads up to version "
            f"{VERSION}; upgrade it"
        )
    body = _unpacked(saved) if version >= 3 else copy.deepcopy(dict(saved))
    options = (body.get("seek") or {}).get("stream", {}).get("options", {})
    if version == 2 and "pack's max_length" in options:
        options.setdefault("pack's budgets", {})  # A distributed checkpoint drops an empty dict.
    if missing := [key for key in (*_KEYS[version], "checksum") if key not in body]:
        raise StateError(f"the state is damaged: it lacks {missing}")
    covered = {key: body[key] for key in (*_KEYS[version], *_OPTIONAL) if key in body}
    if (checksum := checksum_of(covered)) != body["checksum"]:
        raise StateError(
            f"the state is damaged: its saved checksum is {body['checksum']!r}, and its content "
            f"gives {checksum!r}"
        )
    if version < 3:
        body = _from_2({"files": None, "blocks": [], "seek": None} | body)
    return _from_3(body) if version < 4 else body


def checksum_of(body: dict[str, Any]) -> str:
    text = json.dumps(body, sort_keys=True, separators=(",", ":"), default=repr)
    return hex_digest(text)


def _unpacked(saved: Mapping[str, Any]) -> dict[str, Any]:
    try:
        body = json.loads(saved["content"])
        places = [(each["epoch"], each["rows"]) for each in (saved, body)]
    except (KeyError, TypeError, ValueError) as error:
        raise StateError(f"the state is damaged: its content cannot be read ({error!r})") from None
    if places[0] != places[1]:
        raise StateError(
            f"the state is damaged: its epoch and rows are {places[0]}, and in its content "
            f"{places[1]}. Ranks that save one checkpoint must be at the same step"
        )
    return body


def _from_2(body: dict[str, Any]) -> dict[str, Any]:
    layout, seek = dict(body["layout"]), body["seek"]
    layout.pop("remixed", None)
    if layout.pop("counted", False):  # One length for all epochs. Each is now counted by itself.
        del layout["epoch_rows"]
    if seek and seek["summary"] and "begun" not in seek["stream"]:  # It knows one chunk's hash.
        begun = [[seek["chunk"], None, None, seek["summary"]]]
        seek = seek | {"stream": seek["stream"] | {"begun": begun}}
    return body | {"layout": layout, "seek": seek, "lengths": []}


def _from_3(body: dict[str, Any]) -> dict[str, Any]:
    """The begun chunks lay inside the stream's own description."""
    if not (seek := body["seek"]):
        return body
    stream = dict(seek["stream"])
    return body | {"seek": seek | {"chunks": stream.pop("begun", []), "stream": stream}}
