"""The README's figures, worded from the tables in docs/performance.md."""

import textwrap
from pathlib import Path

from release_tests.report import read


def headlines(page: Path) -> str:
    text, _, _, _, _, litdata, _ = read(page, "raw-text")
    padded, packed = (_number(row[1]) for row in read(page, "training"))
    sentences = [
        f"Raw text in Parquet becomes shuffled, packed batches at {text[7]} tokens a second. An "
        f"epoch takes {text[6]} of LitData's time, once the job has started. The first batch takes "
        f"{text[1]}, where LitData's takes {litdata[1]}.",
        f"Materialized data is split {_span(read(page, 'splitting')[:3], 4)} times as fast as by "
        "the faster of Ray's two splitters.",
        f"Tokens in memory are packed {_span(read(page, 'packer-speed'), 5)} times as fast as by "
        "TRL's `pack_dataset`.",
        f"With packing, the demo's model trains on {packed / padded:.1f} times as many tokens a "
        "second as with padded batches.",
    ]
    return "\n".join(textwrap.fill(f"- {each}", 100, subsequent_indent="  ") for each in sentences)


def _number(cell: str) -> float:
    return float(cell.split()[0].replace(",", ""))


def _span(rows: list[list[str]], column: int) -> str:
    """The least and the largest of a column's numbers."""
    numbers = [_number(row[column]) for row in rows]
    return " to ".join(dict.fromkeys(f"{end:g}" for end in (min(numbers), max(numbers))))
