"""The limits on what a text file may hold. docs/formats.md states them."""

MOST_ROW_BYTES = 256 << 20
MOST_DEPTH = 100  # Of lists and objects within each other.
MOST_SPARE_COLUMNS = 1000  # That most rows lack. Each costs memory in every row.

# Past these a column is JSON text.
MOST_TYPED_DEPTH = 56  # Arrow cannot send a type of over 64 levels to another process.
MOST_SPARE_KEYS = 256


def are_spare(keys: int, most: int, rows: int, values: int) -> bool:
    """Whether there are over `most` keys, and so few `values` that nearly all cells are null."""
    return keys > most and keys * rows > 16 * values


def bytes_in(text: str) -> int:
    """As UTF-8. The limits count these, and not characters."""
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


def too_long() -> str:
    return (
        f"the row takes over {MOST_ROW_BYTES >> 20} MB, which is the limit; split it, or look for "
        "missing line ends or a stray quote. If it holds the rows under a key, read it as "
        'Source(path, field="key")'
    )


def too_deep() -> str:
    return f"its values are nested over {MOST_DEPTH} deep, which is the limit"


def too_many_columns(name: str) -> str:
    return (
        f"there are over {MOST_SPARE_COLUMNS:,} keys that most rows lack, such as {name!r}, which "
        "is the limit; name the columns to read with columns="
    )


def too_long_document(way_out: str) -> str:
    return f"a document takes over {MOST_ROW_BYTES >> 20} MB, which is the limit; {way_out}"
