"""What the readers of binary token files share."""

import numpy as np
import pyarrow as pa

from .base import Reader
from .storage import File


class TokenReader(Reader):
    """Its rows have one column: the token ids, in the type that the file has."""

    loads_if_small = False

    def _table(self, tokens: np.ndarray, edges: np.ndarray) -> pa.Table:
        """The documents that lie between the `edges`. The tokens are not copied."""
        documents = pa.ListArray.from_arrays(edges.astype(np.int32), tokens)
        table = pa.table({self.wanted.tokens: documents})
        return table.select(self.wanted.among(table.column_names))

    def _schema(self, dtype: np.dtype) -> pa.Schema:
        return self._table(np.zeros(0, dtype), np.zeros(1)).schema

    @staticmethod
    def _numbers(file: File, offset: int, dtype: np.dtype, first: int, stop: int) -> np.ndarray:
        """Some items of the array that begins at byte `offset` of a file."""
        with file.open() as raw:
            raw.seek(offset + first * dtype.itemsize)
            return np.frombuffer(raw.read_buffer((stop - first) * dtype.itemsize), dtype)


def source_to_write(file: File, dtype: str | None) -> str:
    """Advice for a file of flat tokens. It names a `dtype` unless the file states its own."""
    kind = f", dtype={dtype!r}" if dtype else ""
    return (
        f"If it holds flat token ids, read it as Source({file.name!r}{kind}, end_token=50256), "
        f"with your own {'type and ' * bool(dtype)}end token"
    )
