"""One tensor of a checkpoint."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pjrtctx._drivers.buffer import Buffer
from pjrtctx._drivers.interface import ALIGNMENT
from pjrtctx._files.paths import reading, reopener, version_of
from pjrtctx._runtime.arguments import host_array
from pjrtctx._types.dtypes import Array, DType
from pjrtctx._types.errors import LoadError

CHUNK_BYTES = 2**20  # a zip file reads through a copy of this size


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    # The array itself, or a function that reads it from its file into a row-major one.
    content: Array | Buffer | Callable[[Array], None]
    place: str | None = None  # where it lies in which version of which file

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Array:
        if not callable(self.content):
            return host_array(self.content, "a weight")
        memory = np.empty(self.nbytes + ALIGNMENT, np.uint8)
        array = np.ndarray(self.shape, self.dtype, memory, -memory.ctypes.data % ALIGNMENT)
        self.content(array)
        return array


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

    return Tensor(shape, dtype, read_into, f"{version_of(path)} {offset}")


def in_bytes(data: bytes, offset: int, shape: tuple[int, ...], dtype: DType) -> Tensor:
    def read_into(array: Array) -> None:
        array[...] = np.frombuffer(data, dtype, array.size, offset).reshape(shape)

    return Tensor(shape, dtype, read_into)


def fill(array: Array, file: Any) -> None:
    memory = array.reshape(-1).view(np.uint8)
    for start in range(0, len(memory), CHUNK_BYTES):
        chunk = memory[start : start + CHUNK_BYTES]
        if file.readinto(chunk.data) != len(chunk):
            raise LoadError("it is truncated")
