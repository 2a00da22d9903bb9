"""The options that `tokenize`, `ExampleTokenizer` and the `plan` command share, checked once."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .._common.checks import check_fields, column_name, column_names, one_of, true_or_false
from .._common.names import LABELS, PART_LENGTHS
from .parse.names import OUR_NAMES

TRAIN_ON = ("assistant", "last", "each", "all", "chosen")


class Unsaid(str):
    """The default of an option, as against the same value when the user has given it."""


UNSAID = Unsaid("assistant")


@dataclass(frozen=True)
class TextOptions:
    """`tokenize` describes each option."""

    column: str | None = None
    chat_template: str | None = None
    train_on: str = UNSAID
    keep: Sequence[str] = ()
    invalid: str = "error"
    today: datetime.date | None = None
    rename: Mapping[str, str] | None = None
    ignore: Sequence[str] = ()
    split_special_tokens: bool = False
    join_prompt: bool = False

    def __post_init__(self) -> None:
        check_fields(self, column_name, "column")
        one_of("train_on", self.train_on, TRAIN_ON)
        one_of("invalid", self.invalid, ("error", "drop"))
        check_fields(self, true_or_false, "split_special_tokens", "join_prompt")
        check_fields(self, column_names, "keep", "ignore")
        object.__setattr__(self, "rename", _checked_rename(self.rename))
        if taken := sorted({"input_ids", LABELS, PART_LENGTHS} & set(self.keep)):
            raise ValueError(f"keep names {taken}, which tokenize writes itself")
        if both := sorted(set(self.ignore) & {*(self.rename or ()), self.column}):
            raise ValueError(f"ignore names {both}, which rename or column asks to read")
        if not isinstance(self.chat_template, str | None):
            raise TypeError(f"chat_template must be Jinja text, not {self.chat_template!r}")
        if not isinstance(self.today, datetime.date | None):
            raise TypeError(f"today must be a datetime.date, not {self.today!r}")


def _checked_rename(given: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f'rename takes a dict, such as {{"query": "prompt"}}, not {given!r}')
    for theirs, ours in (given or {}).items():
        column_name("each key of rename", theirs)
        if column_name(f"rename[{theirs!r}]", ours).lower() not in OUR_NAMES:
            raise ValueError(
                f"rename reads {theirs!r} as {ours!r}, which is none of our names: "
                f"{', '.join(OUR_NAMES)}. Each entry is {{name in your data: name that tokenize "
                "knows}"
            )
    return dict(given or {})
