"""Checked reads from a flatbuffer. The library's Python runtime verifies nothing."""

from flatbuffers import number_types
from flatbuffers.table import Table as RawTable

from pjrtctx._types.errors import LoadError

_KINDS = {
    1: number_types.Uint8Flags,
    2: number_types.Uint16Flags,
    4: number_types.Uint32Flags,
}
_OFFSET = 4  # the width of a reference, and of a vector's length


class Table:
    """Fields are named by their number in the schema. An absent one is zero or empty."""

    def __init__(self, data: bytes, reference: int = 0, budget: list[int] | None = None) -> None:
        self._data = data
        # Tables can be shared, so a small file can describe an endless amount of reading.
        self._budget = [8 * len(data)] if budget is None else budget
        self._raw = RawTable(data, 0)
        self._raw.Pos = self._follow(reference)
        self._require(self._raw.Pos, _OFFSET)
        fields = self._raw.Pos - self._raw.Get(number_types.Int32Flags, self._raw.Pos)
        self._require(fields, self._read(fields, 2) + 1)

    def number(self, field: int, width: int) -> int:
        at = self._find(field)
        return 0 if at is None else self._read(at, width)

    def numbers(self, field: int, width: int) -> list[int]:
        return [self._read(at, width) for at in self._elements(self._find(field), width)]

    def blob(self, field: int) -> bytes:
        return self._blob(self._find(field))

    def text(self, field: int) -> str:
        return self.blob(field).decode(errors="replace")

    def texts(self, field: int) -> list[str]:
        references = self._elements(self._find(field), _OFFSET)
        return [self._blob(reference).decode(errors="replace") for reference in references]

    def table(self, field: int) -> "Table":
        at = self._find(field)
        if at is None:
            raise LoadError("it is damaged: a required field is missing")
        return Table(self._data, at, self._budget)

    def tables(self, field: int) -> list["Table"]:
        references = self._elements(self._find(field), _OFFSET)
        return [Table(self._data, reference, self._budget) for reference in references]

    def _find(self, field: int) -> int | None:
        offset = self._raw.Offset(4 + 2 * field)
        return self._raw.Pos + offset if offset else None

    def _blob(self, reference: int | None) -> bytes:
        span = self._elements(reference, 1)
        return self._data[span.start : span.stop]

    def _elements(self, reference: int | None, width: int) -> range:
        if reference is None:
            return range(0)
        start = self._follow(reference) + _OFFSET
        size = self._read(start - _OFFSET, _OFFSET) * width
        self._require(start, size)
        return range(start, start + size, width)

    def _follow(self, reference: int) -> int:
        return reference + self._read(reference, _OFFSET)

    def _read(self, at: int, width: int) -> int:
        self._require(at, width)
        return int(self._raw.Get(_KINDS[width], at))

    def _require(self, at: int, size: int) -> None:
        if at < 0 or at + size > len(self._data):
            raise LoadError("it is truncated or damaged: a field lies outside the file")
        self._budget[0] -= size
        if self._budget[0] < 0:
            raise LoadError("it is damaged: its tables refer to each other too often")
