"""How a CSV file is written: where its header is, its delimiter, and how it escapes a quote."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence

_DELIMITERS = ",;\t|"
_TITLE_LINES = 8
_NAME = re.compile(r"[^\W\d][\w.-]*|")
_USUAL_COLUMNS = {"text", "content", "input_ids", "messages", "conversations", "chosen", "rejected"}
_USUAL_COLUMNS |= {"prompt", "instruction", "question", "input"}
_USUAL_COLUMNS |= {"completion", "output", "response", "answer"}
_ESCAPE_OR_QUOTE = re.compile(r'\\[\\"]|"')


def delimiter_of(header: str, is_tsv: bool) -> str:
    bare = re.sub(r'"[^"]*"', "", header)
    commonest = max(_DELIMITERS, key=bare.count)
    return "\t" if is_tsv and ("\t" in bare or commonest not in bare) else commonest


def title_lines(lines: Sequence[str], is_tsv: bool) -> int:
    """How many of a file's first lines lie above its header. It is 0 unless that is beyond doubt.

    The header must consist of plain names, of which one is usual for training data. The title must
    have no such name, and either be set off by a blank line or fill only one cell in each line.
    Above several usual names it may fill more, if it leaves a cell empty, as merged cells do.
    """
    if lines and lines[0].startswith("sep="):
        return 0
    for number, line in enumerate(lines[:_TITLE_LINES]):
        delimiter = delimiter_of(line, is_tsv)
        *above, header = (
            [cell.strip().strip('"').lower() for cell in each.split(delimiter)]
            for each in lines[: number + 1]
        )
        if _USUAL_COLUMNS.isdisjoint(header):
            continue
        filled = [list(filter(None, cells)) for cells in above]
        if not any(filled) or not all(map(_NAME.fullmatch, header)):
            return 0
        is_set_off = not filled[-1] and not all(map(_NAME.fullmatch, next(filter(None, filled))))
        most = len(header) if len(_USUAL_COLUMNS.intersection(header)) > 1 else min(2, len(header))
        is_narrow = max(map(len, filled)) < most
        return number if is_set_off or is_narrow else 0
    return 0


def escapes_as_spark(lines: Sequence[str], delimiter: str) -> bool:
    """Whether the first lines are no CSV as they stand, but are if a backslash escapes a quote."""
    if not any('\\"' in line for line in lines):
        return False
    return _faults(with_doubled_quotes(lines), delimiter) < _faults(lines, delimiter)


def with_doubled_quotes(lines: Iterable[str]) -> Iterator[str]:
    """Spark's lines as usual CSV. It escapes a backslash too, but only within a quoted cell."""
    is_quoted = False

    def usual(found: re.Match[str]) -> str:
        nonlocal is_quoted
        is_quoted ^= found[0] == '"'
        return {'\\"': '""', "\\\\": "\\"}.get(found[0], '"') if is_quoted else found[0]

    return (_ESCAPE_OR_QUOTE.sub(usual, line) for line in lines)


def _faults(lines: Iterable[str], delimiter: str) -> int:
    """How many rows do not parse. The last one may only be cut short, so it does not count."""
    rows, faults = csv.reader(lines, delimiter=delimiter, strict=True), 0
    while True:
        try:
            for _ in rows:
                pass
            return faults
        except csv.Error as error:
            faults += "end of data" not in str(error)
