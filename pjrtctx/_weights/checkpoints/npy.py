"""NumPy's npy files and npz archives. `np.load` would allocate whatever a header claims."""

import io
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, cast

import numpy as np
from numpy.lib import format as npy

from pjrtctx._dtypes import Array
from pjrtctx._errors import LoadError
from pjrtctx._files import HEAD_BYTES, foreign, read_head, reading, reopener
from pjrtctx._weights.tensor import Checkpoint, Tensor, fill

MAX_COMPRESSION = 1100  # a little over what deflate can reach


def recognizes_archive(head: bytes) -> bool:
    return bool(re.match(rb"(?s)PK\x03\x04.{26}[^\0]*?\.npy", head))


def describe_file(path: Path) -> Tensor:
    with _reading(path):
        if not (head := read_head(path)).startswith(npy.MAGIC_PREFIX):
            raise LoadError(f"it is no npy file, but {foreign(head)}")
    return _describe(path, reopener(path), path.stat().st_size)


def open_archive(path: Path) -> Checkpoint:
    import zipfile

    with _reading(path):
        archive = zipfile.ZipFile(path)
    weakref.finalize(archive, cast(IO[bytes], archive.fp).close)  # with its last tensor
    most = path.stat().st_size * MAX_COMPRESSION
    return {
        member.filename.removesuffix(".npy"): partial(
            _describe, path, partial(archive.open, member), min(member.file_size, most)
        )
        for member in archive.infolist()
    }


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
    path: Path, open: Callable[[], AbstractContextManager[IO[bytes]]], size: int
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

        tensor = Tensor(shape, stored if stored.isnative else stored.newbyteorder(), read_into)
        if min(shape, default=0) < 0 or start + tensor.nbytes > size:
            raise LoadError(f"it is truncated: it is too short for an array of shape {shape}")
        return tensor
