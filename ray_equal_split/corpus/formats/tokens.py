"""What the readers of binary token files share."""

from abc import abstractmethod

import numpy as np
import pyarrow as pa

from ..._common.names import IGNORED, LABELS
from ..files.file import File
from ..files.stores import FileError
from .base import Reader

_LABEL = np.dtype("<i4")


class TokenReader(Reader):
    """Its rows have the token ids in the file's own type, and `labels` if a second file has any."""

    loads_if_small = False

    @property
    @abstractmethod
    def _dtype(self) -> np.dtype: ...

    @property
    @abstractmethod
    def _count(self) -> int:
        """The file's tokens."""

    @property
    def _bytes_per_token(self) -> int:
        return self._dtype.itemsize + _LABEL.itemsize * bool(self.file.labels)

    def _table(self, tokens: np.ndarray, edges: np.ndarray) -> pa.Table:
        """The documents that lie between these `edges` of the file. The tokens are not copied."""
        columns = {self.wanted.tokens: tokens}
        if self.file.labels:
            columns[LABELS] = self._labels(self.file.labels, tokens, int(edges[0]))
        offsets = (edges - edges[0]).astype(np.int32)
        table = pa.table({n: pa.ListArray.from_arrays(offsets, v) for n, v in columns.items()})
        return table.select(self.wanted.among(table.column_names))

    def _schema(self) -> pa.Schema:
        return self._table(np.zeros(0, self._dtype), np.zeros(1)).schema

    def _labels(self, file: File, tokens: np.ndarray, first: int) -> np.ndarray:
        """From a mask with a byte for each token, or from labels as GPT-NeoX writes them."""
        is_mask = file.size == self._count
        if not (is_mask or file.size == self._count * _LABEL.itemsize):
            raise FileError(
                f"{file.name} does not fit {self.file.name}: its {file.size:,} bytes are no mask "
                f"and no labels for {self._count:,} tokens. One of the files is cut short, or "
                "they are from different runs"
            )
        kind = np.dtype("u1") if is_mask else _LABEL
        values = self._numbers(file, 0, kind, first, first + len(tokens))
        labels = np.where(values == (0 if is_mask else IGNORED), IGNORED, tokens.astype(_LABEL))
        if not is_mask and (labels != values).any():
            raise FileError(
                f"{file.name} does not fit {self.file.name}: it has labels that are neither their "
                f"token nor {IGNORED}, so it is from another run, or holds rewards"
            )
        return labels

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
        f"with your own {'type and ' * bool(dtype)}end token, or with start_token= if that begins "
        "each document"
    )
