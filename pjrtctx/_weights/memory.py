"""Memory for weights on the CPU. It lies on huge pages, from which a core reads half as fast again.

Arrays are cut from larger mappings one after another, and each gives its own pages back.
"""

import math
import mmap
import weakref
from contextlib import suppress

import numpy as np

from pjrtctx._drivers.interface import ALIGNMENT
from pjrtctx._kernels import copies
from pjrtctx._process import forking
from pjrtctx._types.dtypes import Array, DType

LEAST_BYTES, SLAB_BYTES = 2**15, 2**26


class _Slab:
    def __init__(self, size: int) -> None:
        self.memory, self.used = mmap.mmap(-1, size, mmap.MAP_PRIVATE), 0
        with suppress(OSError):  # not every kernel has them
            self.memory.madvise(mmap.MADV_HUGEPAGE)

    def take(self, size: int) -> Array:
        array = np.frombuffer(self.memory, np.uint8, size, self.used)
        weakref.finalize(array, self._give_back, self.used, size).atexit = False
        self.used += size
        return array

    def _give_back(self, start: int, size: int) -> None:
        with suppress(OSError):
            self.memory.madvise(mmap.MADV_DONTNEED, start, size)
            self.memory.madvise(mmap.MADV_NOHUGEPAGE, start, size)  # or Linux would fill the gap


_latest: list[_Slab] = []
_lock = forking.Lock()


def empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """Returns an array that the CPU's plugin can also read where it lies."""
    size = math.prod(shape) * dtype.itemsize
    if size < LEAST_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        memory = np.empty(size + ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)
    size += -size % mmap.PAGESIZE
    with _lock:
        if not _latest or _latest[0].used + size > len(_latest[0].memory):
            try:
                _latest[:] = [_Slab(max(size, SLAB_BYTES))]
            except (OSError, OverflowError) as error:
                raise MemoryError(f"there is no room for a weight of {size:,} bytes") from error
        return np.ndarray(shape, dtype, _latest[0].take(size))


def copied(view: Array) -> Array:
    """Returns a row-major copy."""
    copies.assign(copy := empty(view.shape, view.dtype), view)
    return copy


def arrangement(view: Array) -> tuple[tuple[int, int], ...]:
    """Returns the order in which a view goes through its memory, whatever its shape and type."""
    runs: list[tuple[int, int]] = []
    for size, stride in (*zip(view.shape, view.strides, strict=True), (view.itemsize, 1)):
        if size > 1:
            outer = runs.pop()[0] if runs and runs[-1][1] == size * stride else 1
            runs.append((outer * size, stride))
    return tuple(runs)
