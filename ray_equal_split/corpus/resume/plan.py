"""Compares a corpus with a saved one, and plans how to go on. Pure.

`_differences` has the rows of the table in docs/resume.md.
"""

import glob
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..corpus import Corpus
from ..order.mixture import Era
from .saved import Identity, Saved

REMIX = "pass remix=True to load_state_dict()"
_OR_REMIX = f"Or {REMIX} to go on with the change"
_PACK = "pack's "
_MOVE_TOKENS = ("tokenize's ", "pack's column", "pack's unpad")


class Difference(NamedTuple):
    """One difference from the saved corpus, and what a remix does about it."""

    refusal: str  # Why the state is refused without a remix.
    spoils: str = ""  # Why the unread rows of begun chunks are given up.
    repeats: str = ""  # The source whose rows may come again.
    restarts: bool = False  # Whether that source starts a new pass.
    mixes_anew: bool = False
    option: str = ""  # Its name in the state, if it is one of `Corpus.stream_options`.


class Plan(NamedTuple):
    """How to go on from a state."""

    needed: set[str]  # The sources on which its begun chunks may draw.
    gives_up: str  # Why those chunks cannot be finished, if they cannot.
    restarted: dict[str, int]  # The sources that start a new pass, with their old lines' lengths.
    repeating: list[str]
    mixes_anew: bool
    packing: dict[str, Any]  # The saved options of `pack` that differ from today's.
    moves_tokens: bool  # Whether a document's tokens may now lie at other places in it.


def plan_resume(
    saved: Saved, corpus: Corpus, is_within: bool, remix: bool, check: bool
) -> Plan | None:
    """None if the state's epoch starts as a new corpus. Raises if there is no way to go on."""
    needed = {name for era in saved.eras if is_within for name in era.sizes}
    changes = list(_differences(saved, corpus, needed))
    is_only_remixed = remix and all(c.mixes_anew and not c.repeats for c in changes)
    if changes and not (is_within or check or is_only_remixed):
        return None
    between = (
        ". The state lies between two epochs, so check_stream=False would start its epoch on the "
        "new data"
    )
    way_out = "" if is_within else f"{between} as a new corpus"
    _check_holdout(saved, corpus, way_out)
    if changes and not remix:
        raise ValueError(changes[0].refusal + way_out)
    options = [change.option for change in changes]
    repacked = [name for name in options if name.startswith(_PACK)]
    return Plan(
        needed,
        gives_up=next((change.spoils for change in changes if change.spoils), ""),
        restarted={c.repeats: saved.sources[c.repeats]["length"] for c in changes if c.restarts},
        repeating=[change.repeats for change in changes if change.repeats],
        mixes_anew=any(change.mixes_anew or change.restarts for change in changes),
        packing={name.removeprefix(_PACK): saved.options.get(name) for name in repacked},
        moves_tokens=any(name.startswith(_MOVE_TOKENS) for name in options),
    )


def _differences(saved: Saved, corpus: Corpus, needed: set[str]) -> Iterator[Difference]:
    options = _other_options(saved, corpus)
    for name, text in options.items():
        # Under the saved options of `pack`, the begun chunks can be made again and traced.
        is_traceable = name.startswith(_PACK) and f"{_PACK}column" not in options
        spoils = "" if is_traceable else f"{name} has changed"
        yield Difference(f"{text}. {_OR_REMIX}", spoils, mixes_anew=is_traceable, option=name)
    by_digest = {then["digest"]: name for name, then in saved.sources.items()}
    for name, now in corpus.identities.items():
        then = saved.sources.get(name)
        if then and (text := _other_source(now, then)):
            spoils = f"source {name!r} has changed" if name in needed else ""
            yield Difference(f"source {name!r} {text}. {_OR_REMIX}", spoils, name, restarts=True)
        elif not then and (twin := by_digest.get(now["digest"])):
            text = f"has the files of the saved source {twin!r}, whose rows it would repeat"
            yield Difference(
                f"source {name!r} {text}; keep the saved name. {_OR_REMIX}", repeats=name
            )
    if text := _other_mixture(corpus.first_era, saved.eras[-1]):
        yield Difference(f"{text}; {REMIX} to go on with the new mixture", mixes_anew=True)


def _other_options(saved: Saved, corpus: Corpus) -> dict[str, str]:
    now, then = corpus.stream_options(), saved.options
    return {
        name: f"{name} is {now.get(name)!r}, and the saved job had {then.get(name)!r}; use the "
        "saved value"
        for name in now | then
        if now.get(name) != then.get(name) and not corpus.allows(name, then.get(name))
    }


def _other_source(now: Identity, then: Identity) -> str:
    if now["read_as"] != then["read_as"]:
        return (
            f"is read with {now['read_as']}, and the saved job had {then['read_as']}; use the "
            "saved options"
        )
    if not has_its_files(now, then):
        # Earlier releases read all of a folder, whatever its card or its files' names said.
        globs = [f"{glob.escape(path)}/**/*" for path in now["paths"] if "*" not in path]
        hint = f". If it is a folder that has not changed, the saved job's files are {globs}"
        hint = hint if globs and now["files"] < then["files"] else ""
        return (
            f"has other files: {files_of(now)}, and the saved job had {files_of(then)}; use "
            f"those, and add new ones as a source of their own{hint}"
        )
    return "" if now["line"] == then["line"] else "is cut into other pieces"


def has_its_files(now: Identity, then: Identity) -> bool:
    return now["digest"] == then["digest"] and then["sample"] in (None, now["sample"])


def _check_holdout(saved: Saved, corpus: Corpus, way_out: str) -> None:
    """Refuse what would move a row to the other part. Files may be added or lost, but not both."""
    options = _other_options(saved, corpus)
    mixes = "would mix held-out and trained rows"
    if text := options.get("holdout") or options.get("part"):
        raise ValueError(f"{text}, since another one {mixes}{way_out}")
    for name, now in corpus.identities.items() if corpus.options.holdout else ():
        same_paths = (old for old in saved.sources.values() if old["paths"] == now["paths"])
        if not (then := saved.sources.get(name) or next(same_paths, None)):
            continue
        if name in saved.sources and now["read_as"] != then["read_as"]:
            raise ValueError(f"source {name!r} {_other_source(now, then)}, since others {mixes}")
        if _is_rewritten(now, then):
            raise ValueError(
                f"a file of source {name!r} has changed, which would mix its held-out and trained "
                "rows. Put it back as it was, or leave it out. New rows can be added as a source "
                "of their own"
            )


def _is_rewritten(now: Identity, then: Identity) -> bool:
    if "marks" not in then:
        return now["digest"] != then["digest"] and now["files"] == then["files"]
    marks = set(now["marks"].split())
    known = set(then["marks"].split())
    return bool(marks - known and known - marks)


def _other_mixture(new: Era, saved: Era) -> str:
    if list(saved.sizes) != list(new.sizes):
        return f"the sources are {list(new.sizes)}, and the saved ones {list(saved.sizes)}"
    if saved.weights != new.weights:
        return f"the weights are {_weights(new)}, and the saved ones {_weights(saved)}"
    if saved.max_passes != new.max_passes:
        return f"max_passes is {new.max_passes}, and the saved job had {saved.max_passes}"
    if saved.tokens != new.tokens:
        return f"tokens is {new.tokens}, and the saved job had {saved.tokens}"
    if saved.weights and saved.counts_bytes != new.counts_bytes:
        now, then = ("bytes" if era.counts_bytes else "tokens" for era in (new, saved))
        return f"the weights count {now}, and the saved ones {then}"
    return ""


def files_of(identity: Identity) -> str:
    marks = identity["digest"] + (identity["sample"] or "")
    return f"{identity['files']:,} files of {identity['bytes']:,} bytes (hash {marks})"


def _weights(era: Era) -> object:
    return era.weights[0][1] if era.weights and len(era.weights) == 1 else era.weights
