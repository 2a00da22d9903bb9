"""How a corpus differs from the one that a state describes. Pure. Each result is a sentence."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .mixture import Era

if TYPE_CHECKING:
    from .stream import Corpus

Identity = dict[str, Any]  # What a state holds of a source.


def other_options(corpus: "Corpus", then: dict[str, Any]) -> dict[str, str]:
    now = corpus.stream_options()
    return {
        name: f"{name} is {now.get(name)!r}, and the saved job had {then.get(name)!r}; use the "
        "saved value"
        for name in now | then
        if now.get(name) != then.get(name) and not corpus.allows(name, then.get(name))
    }


def differs(now: Identity, then: Identity, *keys: str) -> bool:
    """An older state may lack some of the keys."""
    return any(then.get(key, now[key]) != now[key] for key in keys)


def other_files(now: dict[str, Identity], then: dict[str, Identity]) -> Iterator[str]:
    for name in (name for name in now if name in then):
        declared, saved = (each[name].get("read_as", {}) for each in (now, then))
        if declared != saved:
            yield (
                f"source {name!r} is read with {declared}, and the saved job had {saved}; use the "
                "saved options"
            )
        elif differs(now[name], then[name], "digest", "sample"):
            yield (
                f"source {name!r} has other files: {files_of(now[name])}, and the saved job had "
                f"{files_of(then[name])}; use those, and add new ones as a source of their own"
            )
    for name, twin in twins(now, then):
        yield (
            f"source {name!r} has the files of the saved source {twin!r}, whose rows it would "
            "repeat; keep the saved name"
        )


def twins(now: dict[str, Identity], then: dict[str, Identity]) -> Iterator[tuple[str, str]]:
    """Each new source that is a saved one under another name, and that name."""
    names = {identity["digest"]: name for name, identity in then.items()}
    for name, identity in now.items():
        if name not in then and identity["digest"] in names:
            yield name, names[identity["digest"]]


def other_holdout(now: dict[str, Identity], then: dict[str, Identity]) -> Iterator[str]:
    """The sources in which held-out rows may have moved. Files may be added or lost, not both."""
    for name, new in now.items():
        same_paths = (old for old in then.values() if old["paths"] == new["paths"])
        if not (old := then.get(name) or next(same_paths, None)):
            continue
        if "marks" in old:
            marks, known = set(new["marks"].split()), set(old["marks"].split())
            is_rewritten = bool(marks - known and known - marks)
        else:
            is_rewritten = new["digest"] != old["digest"] and new["files"] == old["files"]
        if name in then and (saved := old.get("read_as", {})) != new.get("read_as", {}):
            yield (
                f"source {name!r} is read with {new.get('read_as', {})}, and the saved job had "
                f"{saved}; use the saved options, since others would mix held-out and trained rows"
            )
        elif is_rewritten:
            yield (
                f"a file of source {name!r} has changed, which would mix its held-out and trained "
                "rows. Put it back as it was, or leave it out. New rows can be added as a source "
                "of their own"
            )


def other_mixture(new: Era, saved: Era) -> str:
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
    marks = identity["digest"] + identity.get("sample", "")
    return f"{identity['files']:,} files of {identity['bytes']:,} bytes (hash {marks})"


def _weights(era: Era) -> object:
    return era.weights[0][1] if era.weights and len(era.weights) == 1 else era.weights
