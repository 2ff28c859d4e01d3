"""One tensor of a checkpoint."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pjrtctx._drivers.buffer import Buffer
from pjrtctx._files.paths import reading, reopener, version_of
from pjrtctx._runtime.arguments import host_array
from pjrtctx._types.dtypes import Array, DType
from pjrtctx._types.errors import LoadError
from pjrtctx._weights import memory

CHUNK_BYTES = 2**20  # a zip file reads through a copy of this size
FIRST_PIECE_SIZE, PIECE_SIZE = 2**10, 2**16  # elements


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    # The array itself, or a function that reads it from its file into a row-major one.
    content: Array | Buffer | Callable[[Array], None]
    place: str | None = None  # where it lies in which version of which file
    stream: Callable[[], Iterator[Array]] | None = None  # for `pieces`, without reading it whole

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Array:
        if not callable(self.content):
            return host_array(self.content, "a weight")
        self.content(array := memory.empty(self.shape, self.dtype))
        return array

    def pieces(self) -> Iterator[Array]:
        """Yields its elements in flat arrays, each of which may take the place of the last."""
        return self.stream() if self.stream else _cut(self.read().reshape(-1))


Checkpoint = Mapping[str, Callable[[], Tensor]]  # lazy, because an unused entry may be anything


def in_memory(name: str, value: Any) -> Tensor:
    if not isinstance(value, Buffer | np.ndarray):
        array = host_array(value, f"the weight {name!r}")
        return Tensor(array.shape, array.dtype, array)
    dtype = value.dtype if value.dtype.isnative else value.dtype.newbyteorder()
    return Tensor(value.shape, dtype, value._compact() if isinstance(value, Buffer) else value)


def in_file(path: Path, offset: int, shape: tuple[int, ...], dtype: DType) -> Tensor:
    open_again = reopener(path)

    def read_into(array: Array) -> None:
        with reading(path), open_again() as file:
            file.seek(offset)
            fill(array, file)

    def stream() -> Iterator[Array]:
        room = np.empty(PIECE_SIZE, dtype)
        with reading(path), open_again() as file:
            file.seek(offset)
            for start, stop in _spans(math.prod(shape)):
                fill(piece := room[: stop - start], file)
                yield piece

    return Tensor(shape, dtype, read_into, f"{version_of(path)} {offset}", stream)


def in_bytes(data: bytes, offset: int, shape: tuple[int, ...], dtype: DType) -> Tensor:
    def read_into(array: Array) -> None:
        array[...] = np.frombuffer(data, dtype, array.size, offset).reshape(shape)

    def stream() -> Iterator[Array]:
        return _cut(np.frombuffer(data, dtype, math.prod(shape), offset))

    return Tensor(shape, dtype, read_into, stream=stream)


def _spans(size: int) -> Iterator[tuple[int, int]]:
    return pairwise([0, *range(FIRST_PIECE_SIZE, size, PIECE_SIZE), size])


def _cut(flat: Array) -> Iterator[Array]:
    return (flat[start:stop] for start, stop in _spans(len(flat)))


def fill(array: Array, file: Any) -> None:
    flat = array.reshape(-1).view(np.uint8)
    for start in range(0, len(flat), CHUNK_BYTES):
        chunk = flat[start : start + CHUNK_BYTES]
        if file.readinto(chunk.data) != len(chunk):
            raise LoadError("it is truncated")
