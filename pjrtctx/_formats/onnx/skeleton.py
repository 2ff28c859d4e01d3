"""Takes the weights out of an ONNX file without parsing the rest, and without reading them.

What remains is the skeleton: the same model, in which each large or external tensor is a stub that
holds only its number. The weights are then read from the file when they are needed, like those of
a checkpoint. The onnx package would hold all of them in memory twice, and is slow to import.
"""

import math
import mmap
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from pjrtctx._drivers import protobuf
from pjrtctx._files.paths import inside, reading
from pjrtctx._graph.element_types import DTYPES
from pjrtctx._types.dtypes import BY_DTYPE, Array, DType
from pjrtctx._types.errors import LoadError
from pjrtctx._weights.tensor import Tensor, in_bytes, in_file

LARGE_BYTES = 256  # a smaller tensor stays in the graph, and becomes a constant of the program
MAX_NESTING = 24  # of subgraphs; protobuf's own parser stops soon after

# For each kind of message, the fields that may lead to a tensor.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
# The fields of a TensorProto.
_DIMS, _TYPE, _NAME, _EXTERNAL_DATA, _LOCATION = 1, 2, 8, 13, 14
_AS_BYTES, _AS_VARINTS = (4, 9, 10), (5, 7, 11)


Stored = Callable[[int, tuple[int, ...], DType], Tensor]  # from an offset, a shape and a type
Skips = Callable[[str, str], bool]  # whether to leave an external tensor, by its name and its file


def split(path: Path, data_folder: Path, skips: Skips) -> tuple[bytes, list[Tensor]]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _Splitter(data, partial(in_file, path), data_folder, skips).split()


def split_bytes(data: bytes, data_folder: Path | None, skips: Skips) -> tuple[bytes, list[Tensor]]:
    return _Splitter(data, partial(in_bytes, data), data_folder, skips).split()


class _Splitter:
    def __init__(
        self, data: mmap.mmap | bytes, stored: Stored, data_folder: Path | None, skips: Skips
    ) -> None:
        self._data, self._stored, self._data_folder, self._skips = data, stored, data_folder, skips
        self.tensors: list[Tensor] = []

    def split(self) -> tuple[bytes, list[Tensor]]:
        try:
            return self.strip("model", 0, len(self._data), depth=0), self.tensors
        except LoadError:
            raise
        except (IndexError, ValueError, TypeError, AttributeError) as error:
            raise LoadError(f"it is a truncated or damaged ONNX file: {error}") from None

    def strip(self, kind: str, start: int, end: int, depth: int) -> bytes:
        if depth > MAX_NESTING + 1:
            raise LoadError(f"its subgraphs are nested more than {MAX_NESTING} deep")
        if kind == "tensor":
            return self._stub(start, end) or self._data[start:end]
        pieces, children = [], _CHILDREN[kind]
        for number, head, body, stop in self._fields(start, end):
            child = children.get(number)
            if child and (
                stop - body >= LARGE_BYTES or self._data.find(b"location", body, stop) > 0
            ):
                inner = self.strip(child, body, stop, depth + (child == "graph"))
                pieces.append(protobuf.nested(number, inner))
            else:
                pieces.append(self._data[head:stop])
        return b"".join(pieces)

    def _fields(self, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
        """Yields each field's number, and where it starts, where its value starts and its end."""
        while at < end:
            tag, body = protobuf.read_varint(self._data, at)
            if tag & 7 in (0, 2):
                size, stop = protobuf.read_varint(self._data, body)
                body, stop = (stop, stop + size) if tag & 7 else (body, stop)
            else:
                stop = body + (8 if tag & 7 == 1 else 4)
            if stop > end or tag & 7 not in (0, 1, 2, 5):
                raise ValueError("a field runs past the end of what holds it")
            yield tag >> 3, at, body, stop
            at = stop

    def _stub(self, start: int, end: int) -> bytes | None:
        """Notes a tensor and returns its stub, or returns None if it is to stay as it is."""
        stored, rest = [], []
        for number, head, body, stop in self._fields(start, end):
            if number in _AS_BYTES + _AS_VARINTS:
                stored.append((number, body, stop - body))
            else:
                rest.append(self._data[head:stop])
        fields = protobuf.fields(b"".join(rest))
        shape, name = tuple(protobuf.integers(fields[_DIMS])), b"".join(fields[_NAME])
        if (dtype := DTYPES.get(sum(fields[_TYPE]))) is None:
            return None
        if max(shape, default=0) >= 2**63:
            raise ValueError("a tensor has a negative size")
        if any(fields[_LOCATION]):
            pairs = map(protobuf.fields, fields[_EXTERNAL_DATA])
            where = {b"".join(pair[1]).decode(): b"".join(pair[2]).decode() for pair in pairs}
            if self._skips(name.decode(), where.get("location", "")):
                self.tensors.append(Tensor(shape, dtype, _refuse))
            else:
                self.tensors.append(self._external(where, shape, dtype))
        elif len(stored) == 1 and stored[0][2] >= LARGE_BYTES:
            number, offset, size = stored[0]
            find = _from_bytes if number in _AS_BYTES else _from_varints
            self.tensors.append(find(self._stored, offset, size, shape, dtype))
        else:
            return None
        index = protobuf.nested(1, b"index") + protobuf.nested(2, b"%d" % (len(self.tensors) - 1))
        stub = [protobuf.integer(_DIMS, size) for size in shape]
        stub += protobuf.integer(_TYPE, fields[_TYPE][0]), protobuf.nested(_NAME, name)
        return b"".join(
            [*stub, protobuf.nested(_EXTERNAL_DATA, index), protobuf.integer(_LOCATION, 1)]
        )

    def _external(self, where: dict[str, str], shape: tuple[int, ...], dtype: DType) -> Tensor:
        if self._data_folder is None:
            raise LoadError(
                "its weights are in an external data file. Give the model's path, or name that "
                "file's folder in session.model_external_initializers_file_folder_path"
            )
        file = inside(self._data_folder, where.get("location", ""))
        if not file.is_file():
            raise LoadError(
                f"its weights are in the external data file {where.get('location')!r}, which is "
                "missing. That file must be in the same folder as the model"
            )
        offset, size = int(where.get("offset", 0)), _stored_bytes(shape, dtype)
        with reading(file):
            if not 0 <= offset <= file.stat().st_size - size:
                raise LoadError("it is truncated, or is a Git LFS pointer: it is too short")
            size = int(where.get("length", 0)) or size
            return _from_bytes(partial(in_file, file), offset, size, shape, dtype)


def _refuse(array: Array) -> None:
    raise LoadError("one of its external tensors was neither read nor replaced")


def _stored_bytes(shape: tuple[int, ...], dtype: DType) -> int:
    return -(-math.prod(shape) * BY_DTYPE[dtype].bits // 8)


def _from_bytes(
    stored: Stored, offset: int, size: int, shape: tuple[int, ...], dtype: DType
) -> Tensor:
    if size != _stored_bytes(shape, dtype):
        raise LoadError(f"it is damaged: a tensor of {dtype}{list(shape)} has {size} bytes")
    if BY_DTYPE[dtype].bits >= 8:
        return stored(offset, shape, dtype)
    return _decoded(stored(offset, (size,), np.dtype(np.uint8)), shape, dtype, np.asarray)


def _from_varints(
    stored: Stored, offset: int, size: int, shape: tuple[int, ...], dtype: DType
) -> Tensor:
    def decode(data: Array) -> Array:
        ends = np.flatnonzero(data < 0x80)
        starts = np.append(0, ends[:-1] + 1)
        numbers = np.zeros(len(ends), np.uint64)
        for place in range(min((ends - starts).max(initial=0) + 1, 10)):
            digits = np.where(
                starts + place <= ends, data[np.minimum(starts + place, ends)] & 0x7F, 0
            )
            numbers |= digits.astype(np.uint64) << np.uint64(7 * place)
        return numbers.astype(f"u{dtype.itemsize}").view(np.uint8)

    if size < _stored_bytes(shape, dtype) // dtype.itemsize or dtype.kind == "c":
        raise LoadError(f"it is damaged: a tensor of {dtype}{list(shape)} has {size} bytes")
    return _decoded(stored(offset, (size,), np.dtype(np.uint8)), shape, dtype, decode)


def _decoded(
    stored: Tensor, shape: tuple[int, ...], dtype: DType, decode: Callable[[Array], Array]
) -> Tensor:
    def read_into(array: Array) -> None:
        data, bits = decode(stored.read()), BY_DTYPE[dtype].bits
        if len(data) != _stored_bytes(shape, dtype):
            raise LoadError(f"the model is damaged: a tensor does not have the shape {shape}")
        if bits < 8:  # ONNX packs these, and NumPy gives each a byte
            data = data[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
        array[...] = data.ravel()[: array.nbytes].view(dtype).reshape(shape)

    return Tensor(shape, dtype, read_into, stored.place)
