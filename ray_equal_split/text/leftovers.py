"""Collects the unused columns and keys that may matter, and words one error for all of them."""

import re
from collections.abc import Iterable

from .options import TextOptions

_REASONING = re.compile(r"(?<![a-z])cot(?![a-z])|think|thought|reason|rationale", re.I)


class Leftovers:
    """The columns and keys that matter and are not used, and a prompt that has two readings.

    Attributes:
        first_row: The first that has any.
        passed: The columns and keys that were left over, and held nothing that matters.
        beside_tokens: The columns of examples in rows that have unmarked token ids too.
        has_joined_prompt: Whether a plain prompt was clearly meant to be continued by its answer.
    """

    def __init__(self, options: TextOptions, accepted: Iterable[str] = ()) -> None:
        self.first_row, self.passed, self.beside_tokens = 0, set[str](), list[str]()
        self.has_joined_prompt = False
        self._options, self._kinds = options, dict[str, str]()
        self._harmless = {name.lower() for name in (*options.ignore, *accepted)}
        self._verdict = self._prompt = self._seam = ""

    def __bool__(self) -> bool:
        return bool(self._kinds or self._verdict or self._prompt)

    @property
    def names(self) -> list[str]:
        return list(self._kinds)

    def add(self, row: int, kind: str, names: Iterable[str]) -> None:
        for name in names:
            if name.lower() not in self._harmless:
                self._note(row)
                self._kinds.setdefault(name, kind)

    def add_verdict(self, row: int, column: str) -> None:
        """A column of booleans says which answers are good, so it must not just be ignored."""
        self._note(row)
        self._verdict = column

    def add_glued_prompt(self, row: int, column: str, seam: str) -> None:
        self._note(row)
        self._prompt, self._seam = column, self._seam or seam

    def _note(self, row: int) -> None:
        self.first_row = self.first_row if self else row

    def refusal(self) -> str:
        causes = [self._about_unused()] if self._kinds else []
        if name := self._verdict:
            causes.append(
                f"the column {name!r} seems to say which answers are good, and tokenize would "
                "teach the bad ones too. To learn only the good ones, give read_corpus "
                f"transform=lambda rows: rows.filter(rows[{name!r}]).drop_columns({name!r})"
            )
        if name := self._prompt:
            rename = {**(self._options.rename or {}), name: "question"}
            causes.append(
                f"the column {name!r} would be joined to its answer with nothing between them, as "
                f"in {self._seam!r}. If it is a user's message for the chat template, pass "
                f"rename={rename}. If the answer continues it as it stands, pass join_prompt=True"
            )
        return ". Also, ".join(causes)

    def about_lost_reasoning(self, column: str) -> str:
        return (
            f"the chat template cannot show the reasoning in column {column!r}. Use the template "
            f"of a reasoning model. To learn the answers alone, pass {self._ignoring([column])}"
        )

    def _ignoring(self, names: list[str]) -> str:
        """The arguments that leave these out. A name cannot be both renamed and ignored."""
        rename, lower = self._options.rename or {}, set(map(str.lower, names))
        rest = {theirs: ours for theirs, ours in rename.items() if theirs.lower() not in lower}
        return f"ignore={[*self._options.ignore, *names]}" + f", rename={rest}" * (rest != rename)

    def _about_unused(self) -> str:
        shown = ", ".join(f"{kind} {name!r}" for name, kind in self._kinds.items())
        text = (
            f"tokenize does not use the {shown}, so the model would not see what is there. If that "
            f"is meant, pass {self._ignoring(self.names)}"
        )
        if self.beside_tokens:
            stored = self._ignoring(list(dict.fromkeys(self.beside_tokens)))
            return f"{text} to tokenize anew. To train on the stored tokens, pass {stored}"
        thoughts = (n for n in self._kinds if _REASONING.search(n) and n.lower() != "reasoning")
        if name := next(thoughts, None):
            rename = {**(self._options.rename or {}), name: "reasoning"}
            return f"{text}. If {name!r} is the reasoning behind the answer, pass {rename=}"
        return (
            f"{text}. Or read it under a name that tokenize knows, with rename=, or pass a column "
            "on with keep="
        )
