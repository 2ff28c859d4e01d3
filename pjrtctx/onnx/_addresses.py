"""Memory that a caller has bound by its address, as libraries do with PyTorch's tensors."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pjrtctx._drivers import dlpack
from pjrtctx._drivers.buffer import Buffer
from pjrtctx._runtime.padded import PaddedBuffer
from pjrtctx._types.dtypes import Array, DType
from pjrtctx._types.errors import ArgumentError


def memory_at(device: str, card: int, dtype: DType, shape: Sequence[int], address: int) -> Any:
    """Returns an array over the memory, or what stands for one if it is on a card."""
    sizes = tuple(map(int, shape))
    if not math.prod(sizes):
        return np.empty(sizes, dtype)
    if not address:
        raise ArgumentError("the address of a tensor that has elements cannot be 0")
    if device == "cuda":
        return CardMemory(card or 0, address, sizes, dtype)
    if device != "cpu":
        raise ArgumentError(
            f"memory on {device} cannot be bound by its address; bind an OrtValue instead"
        )
    memory = (ctypes.c_char * (math.prod(sizes) * dtype.itemsize)).from_address(address)
    return np.frombuffer(memory, dtype).reshape(sizes)


@dataclass(frozen=True)
class CardMemory:
    """A row-major tensor on an NVIDIA card. Each use follows the work on the default stream."""

    card: int
    address: int
    shape: tuple[int, ...]
    dtype: DType

    @property
    def _runtime(self) -> Any:
        from pjrtctx._targets.cuda import RUNTIME

        return RUNTIME

    def wait_for_every_stream(self) -> None:
        self._runtime.wait(self.card, for_every_stream=True)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        self._runtime.read(self.card, self.address, array := np.empty(self.shape, self.dtype))
        return array

    def __setitem__(self, _: Any, value: Buffer | Array) -> None:
        """Overwrites the whole tensor with one of the same shape and type."""
        is_here = isinstance(value, Buffer) and value.device._dlpack == self.__dlpack_device__()
        if isinstance(value, np.ndarray | PaddedBuffer) or not is_here:
            self._runtime.write(self.card, self.address, np.asarray(value, order="C"))
            return
        source, size = value._pin(), math.prod(self.shape) * self.dtype.itemsize
        try:
            self._runtime.move(self.card, self.address, source, size)
        finally:
            value._unpin()

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.card

    def __dlpack__(self, *, max_version: Any = None, dl_device: Any = None, **_: Any) -> object:
        versioned = max_version is not None and max_version[0] >= 1
        if dl_device == dlpack.HOST:
            return dlpack.give(np.asarray(self), versioned)
        self._runtime.wait(self.card)
        return dlpack.lend(self, self.address, self.__dlpack_device__(), versioned)
