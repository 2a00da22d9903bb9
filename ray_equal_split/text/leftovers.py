"""Gathers what some rows hold that is in no example's tokens, and words the refusal."""

from collections.abc import Iterable, Sequence


class Leftovers:
    """The columns and keys that matter, are not used, and are not among those to `ignore`.

    Attributes:
        first_row: The first that has any.
        beside_tokens: The columns of examples in rows that have unmarked token ids too.
    """

    def __init__(self, ignore: Sequence[str]) -> None:
        self.first_row, self.beside_tokens = 0, list[str]()
        self._ignore, self._kinds = ignore, dict[str, str]()

    @property
    def names(self) -> list[str]:
        return list(self._kinds)

    def add(self, row: int, kind: str, names: Iterable[str]) -> None:
        for name in names:
            if name.lower() not in map(str.lower, self._ignore):
                self.first_row = self.first_row if self._kinds else row
                self._kinds.setdefault(name, kind)

    def refusal(self) -> str:
        shown = ", ".join(f"{kind} {name!r}" for name, kind in self._kinds.items())
        text = (
            f"tokenize does not use the {shown}, so the model would not see what is there. If that "
            f"is meant, pass ignore={[*self._ignore, *self._kinds]}"
        )
        if self.beside_tokens:
            stored = [*self._ignore, *dict.fromkeys(self.beside_tokens)]
            return f"{text} to tokenize anew. To train on the stored tokens, pass ignore={stored}"
        return f"{text}. Or read a name as one of ours with rename=, or pass a column on with keep="
