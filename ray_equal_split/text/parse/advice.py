"""Works out the arguments that would read a row whose columns fit no kind of example."""

from collections.abc import Callable
from typing import Any

from .fields import Fields
from .leftovers import is_harmless, may_be_content
from .names import ANSWERS, PROMPTS

_IN_GENERAL = (
    "Read them under those names with rename=, name a column of text or of messages with column=, "
    "or bring the rows into such a form with a transform= in read_corpus"
)


def how_to_read(row: Fields, is_chat: Callable[[Any], bool]) -> str:
    """Each reading that is likely, with what it assumes."""
    known = set(row.spelling.values())
    unknown = {n: v for n, v in row.left_over().items() if n not in known and not is_harmless(n)}
    for name in (name for name, value in unknown.items() if is_chat(value) and not known):
        rename = {name: "messages"}
        return f"If {name!r} is the conversation, pass {rename=}"
    texts = [n for n, value in unknown.items() if isinstance(value, str) and n.lower() != "title"]
    prose = [name for name in texts if may_be_content(unknown[name])]
    halves = {"question": PROMPTS, "answer": ANSWERS}
    lacking = [half for half, names in halves.items() if not any(name in row for name in names)]
    candidates = prose if len(prose) >= len(lacking) else texts
    ways = []
    for name in (name for name in unknown if lacking == ["answer"] and "answer" in name.lower()):
        if path := _path_to_text(unknown[name]):
            answers = f"[value{path} for value in rows[{name!r}].to_pylist()]"
            return (
                f"If {name}{path} is the answer, give read_corpus transform=lambda rows: "
                f"rows.append_column('answer', [{answers}]).drop_columns({name!r})"
            )
    if lacking and len(candidates) >= len(lacking):
        rename = dict(zip(candidates, lacking, strict=False))
        meant = " and ".join(f"{name!r} is the {half}" for name, half in rename.items())
        ways.append(f"If {meant}, pass rename={rename}")
    if len(lacking) != 1 and texts:
        longest = max(texts, key=lambda name: len(unknown[name]))
        ways.append(f"If {longest!r} is a document, pass column={longest!r}")
    return ". ".join(ways or [_IN_GENERAL])


def _path_to_text(value: Any) -> str | None:
    """As Python, the subscripts that lead to the first text within a value."""
    if isinstance(value, str):
        return ""
    items = enumerate(value[:1]) if isinstance(value, list) else ()
    for key, item in value.items() if isinstance(value, dict) else items:
        if (rest := _path_to_text(item)) is not None:
            return f"[{key!r}]{rest}"
    return None
