"""A callback's arrays cross between a GPU and Python through pinned memory, on XLA's stream."""

import ctypes
import queue
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_size_t, c_void_p
from typing import NamedTuple

import numpy as np

from pjrtctx._drivers.handlers import Copier
from pjrtctx._targets.gpu_runtime import Runtime
from pjrtctx._types.dtypes import Array
from pjrtctx._types.errors import ExecutionError
from pjrtctx._types.spec import TensorSpec

BLOCK_BYTES = 8 * 2**20  # each copy in progress holds one block, whatever the arrays' size
WAIT_SECONDS = 60  # for a block, if failed copies have used up those of a run
PORTABLE = 1  # pinned for every card


class _Piece(NamedTuple):
    device: int
    host: int
    offset: int  # in the block
    size: int


class StagingCopier(Copier):
    """Keeps one pinned block for each device of each run in progress.

    Allocating or freeing pinned memory waits for the device, which can deadlock with a collective.
    So blocks are allocated before a run starts, and are never freed.
    """

    on_stream = True

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._idle = queue.SimpleQueue[int]()
        self._unreserved, self._lock = 0, threading.Lock()

    def reserve(self, ordinals: Sequence[int]) -> None:
        with self._lock:
            while self._unreserved < len(ordinals):
                self._idle.put(self._allocate(ordinals[0]))
                self._unreserved += 1
            self._unreserved -= len(ordinals)

    def release(self, ordinals: Sequence[int]) -> None:
        with self._lock:
            self._unreserved += len(ordinals)

    def read(self, stream: int, sources: Sequence[int], specs: Sequence[TensorSpec]) -> list[Array]:
        arrays = [np.empty(spec._sizes, spec.dtype) for spec in specs]
        runtime = self._runtime
        with self._block() as block:
            for pieces in _blockfuls(sources, arrays):
                for device, _, offset, size in pieces:
                    runtime.start_copy(runtime.to_host, block + offset, device, size, stream)
                runtime.call(runtime.synchronize, c_void_p(stream))
                for _, host, offset, size in pieces:
                    ctypes.memmove(host, block + offset, size)
        return arrays

    def write(self, stream: int, destinations: Sequence[int], arrays: Sequence[Array]) -> None:
        runtime = self._runtime
        with self._block() as block:
            for pieces in _blockfuls(destinations, arrays):
                for device, host, offset, size in pieces:
                    ctypes.memmove(block + offset, host, size)
                    runtime.start_copy(runtime.to_device, device, block + offset, size, stream)
                runtime.call(runtime.synchronize, c_void_p(stream))  # frees the block

    @contextmanager
    def _block(self) -> Iterator[int]:
        """After a failure a copy may still be queued, so that block is never used again."""
        try:
            block = self._idle.get(timeout=WAIT_SECONDS)
        except queue.Empty:
            raise ExecutionError("no pinned memory is left for a callback's arrays") from None
        try:
            yield block
        except BaseException:
            with self._lock:
                self._unreserved -= 1
            raise
        self._idle.put(block)

    def _allocate(self, ordinal: int) -> int:
        runtime, block = self._runtime, c_void_p()
        with runtime.on_card(ordinal):
            runtime.call(runtime.allocate, ctypes.byref(block), c_size_t(BLOCK_BYTES), PORTABLE)
        return block.value or 0


def _blockfuls(addresses: Sequence[int], arrays: Sequence[Array]) -> Iterator[list[_Piece]]:
    """Packs small arrays into one block, and cuts large ones into several."""
    pieces, used = [], 0
    for address, array in zip(addresses, arrays, strict=True):
        done = 0
        while size := min(array.nbytes - done, BLOCK_BYTES - used):
            pieces.append(_Piece(address + done, array.ctypes.data + done, used, size))
            done, used = done + size, used + size
            if used == BLOCK_BYTES:
                yield pieces
                pieces, used = [], 0
    if pieces:
        yield pieces
