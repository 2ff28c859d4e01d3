"""A nameless temporary file, for the original values of weights that are held in another form."""

import os
import weakref

import numpy as np

from pjrtctx._process import forking
from pjrtctx._types.dtypes import Array
from pjrtctx._weights.tensor import Tensor


class Spill:
    """It lasts as long as one of the tensors that it has returned."""

    def __init__(self) -> None:
        import tempfile

        self._file, self._lock = tempfile.TemporaryFile(), forking.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.writer = os.getpid()  # a forked child shares the file, and so may only read it

    def put(self, values: Array) -> Tensor:
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(np.ravel(values).view(np.uint8).data)
            self._file.flush()

        def read_into(array: Array) -> None:
            with self._lock:
                stored = np.memmap(self._file, np.uint8, "r", offset, array.nbytes)
            array[...] = stored.view(array.dtype).reshape(array.shape)

        return Tensor(values.shape, values.dtype, read_into)
