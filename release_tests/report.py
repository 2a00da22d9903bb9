"""What a benchmark returns, and how it is printed."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Table:
    name: str  # Names the table's place in docs/performance.md.
    header: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def show(tables: Iterable[Table]) -> None:
    for table in tables:
        print(f"\n{table.name}\n\n{table.markdown()}", flush=True)


def fill(page: Path, name: str, text: str) -> None:
    """Put `text` in place of the paragraph after the page's comment `<!-- name -->`."""
    filled, found = _place(name).subn(lambda _: text, page.read_text(encoding="utf-8"))
    if not found:
        raise SystemExit(f"{page} has no place for the table {name!r}")
    page.write_text(filled, encoding="utf-8")


def read(page: Path, name: str) -> list[list[str]]:
    """The rows of a table that `fill` has put into the page."""
    (table,) = _place(name).findall(page.read_text(encoding="utf-8"))
    return [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]


def _place(name: str) -> re.Pattern[str]:
    return re.compile(f"(?<=<!-- {name} -->\n\n).+(?:\n.+)*")
