"""What a benchmark returns, and how it is printed."""

from collections.abc import Iterable
from dataclasses import dataclass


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
