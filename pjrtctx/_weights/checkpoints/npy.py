"""NumPy's npy files and npz archives. `np.load` would allocate whatever a header claims."""

import io
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from pjrtctx._files.paths import HEAD_BYTES, foreign, read_head, reading, reopener, version_of
from pjrtctx._types.dtypes import Array
from pjrtctx._types.errors import ArgumentError, LoadError
from pjrtctx._weights.tensor import Checkpoint, Tensor, fill

MAX_COMPRESSION = 1100  # a little over what deflate can reach


def recognizes_archive(head: bytes) -> bool:
    return bool(re.match(rb"(?s)PK\x03\x04.{26}[^\0]*?\.npy", head))


def describe_file(path: Path) -> Tensor:
    with _reading(path):
        if not (head := read_head(path)).startswith(npy.MAGIC_PREFIX):
            raise LoadError(f"it is no npy file, but {foreign(head)}")
    return _describe(path, reopener(path), path.stat().st_size, version_of(path))


def open_archive(path: Path) -> Checkpoint:
    import zipfile

    file = _OpenOnlyToRead(path)
    with _reading(path), file.opened():
        archive = zipfile.ZipFile(file)

    @contextmanager
    def open_member(member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
        with file.opened(), archive.open(member) as opened:
            yield opened

    most, version = path.stat().st_size * MAX_COMPRESSION, version_of(path)
    return {
        member.filename.removesuffix(".npy"): partial(
            _describe,
            path,
            partial(open_member, member),
            min(member.file_size, most),
            f"{version} {member.header_offset}",
        )
        for member in archive.infolist()
    }


def write(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    """Unlike `np.save`, this keeps the names of bfloat16 and its kin."""
    if len(arrays) != 1:
        raise ArgumentError(f"an npy file holds one array, not {len(arrays)}; name an npz file")
    (array,) = arrays.values()
    dtype = array.dtype.str if array.dtype.isbuiltin == 1 else array.dtype.name
    npy.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": array.shape})
    file.write(array.reshape(-1).view(np.uint8).data)


def write_archive(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    import zipfile

    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write(member, {name: array})


class _OpenOnlyToRead:
    """The file under a ZipFile. Opening the ZipFile for each tensor would take quadratic time."""

    def __init__(self, path: Path) -> None:
        self._open_again, self._lock = reopener(path), threading.Lock()
        self._file: IO[bytes] | None = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        with self._lock, self._open_again() as self._file:
            yield

    def __getattr__(self, name: str) -> Any:
        # ZipFile keeps `tell` and other methods, so each must find the file when it is called.
        getattr(self._file, name)
        return lambda *args: getattr(self._file, name)(*args)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    with reading(path):
        try:
            yield
        except (LoadError, OSError):
            raise
        except Exception as error:  # NumPy and zipfile raise a dozen kinds
            raise LoadError(f"it is truncated or damaged: {error}") from None


def _describe(
    path: Path, open: Callable[[], AbstractContextManager[IO[bytes]]], size: int, place: str
) -> Tensor:
    with _reading(path), open() as file:
        head = io.BytesIO(file.read(HEAD_BYTES))
        old = npy.read_magic(head) == (1, 0)
        header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        (shape, by_column, stored), start = header(head), head.tell()
        if stored.hasobject:
            raise LoadError("it holds pickled objects, which are never loaded")

        def read_into(array: Array) -> None:
            with _reading(path), open() as file:
                file.read(start)
                if stored.isnative and not by_column:
                    fill(array, file)
                else:
                    fill(raw := np.empty(shape[::-1] if by_column else shape, stored), file)
                    array.view(tensor.dtype)[...] = raw.T if by_column else raw

        dtype = stored if stored.isnative else stored.newbyteorder()
        tensor = Tensor(shape, dtype, read_into, place)
        if min(shape, default=0) < 0 or start + tensor.nbytes > size:
            raise LoadError(f"it is truncated: it is too short for an array of shape {shape}")
        return tensor
