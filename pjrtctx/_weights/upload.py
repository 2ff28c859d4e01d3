"""Puts weights on a device, with little more memory than they take."""

import ctypes
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

import numpy as np

from pjrtctx._drivers import dlpack
from pjrtctx._drivers.buffer import Buffer
from pjrtctx._drivers.device import Device, first_local
from pjrtctx._dtypes import BY_DTYPE, Array
from pjrtctx._errors import LoadError
from pjrtctx._progress import progress
from pjrtctx._runtime import arguments
from pjrtctx._runtime.backend import Backend
from pjrtctx._runtime.sharded import Placement
from pjrtctx._weights.tensor import Tensor

Key = TypeVar("Key")

IN_PLACE_BYTES = 2**20  # from this size on, a second copy in memory is worth avoiding


class Uploader(Generic[Key]):
    """Reads each tensor when it is asked for. Buffers on the device are shared, not copied."""

    def __init__(
        self, backend: Backend, tensors: dict[Key, Tensor], devices: Sequence[Device]
    ) -> None:
        device = first_local(devices)
        self._backend, self._device = backend, device
        self._split: dict[tuple[Key, Placement], Buffer] = {}
        self.tensors = tensors  # updated in place, so that nobody else holds the originals
        self._fetched: weakref.WeakValueDictionary[Key, Buffer] = weakref.WeakValueDictionary()
        for key, tensor in tensors.items():
            if tensor.dtype not in BY_DTYPE or len(tensor.shape) > 64:
                raise LoadError(f"the weight {key!r} is of {tensor.dtype}, which PJRT cannot hold")
        self._total = sum(self.nbytes(key) for key in tensors if not self.is_resident(key))
        free = backend.target.free_memory(device) if self._total else None
        if free is not None and self._total > free * len(devices):
            raise LoadError(
                f"the weights take {self._total / 2**20:,.0f} MiB, and {device} has "
                f"{free / 2**20:,.0f} MiB free. Use a narrower dtype, or more devices"
            )

    def nbytes(self, key: Key) -> int:
        return self.tensors[key].nbytes

    def is_resident(self, key: Key) -> bool:
        content = self.tensors[key].content
        return (
            isinstance(content, Buffer) and not content._is_split and content.device is self._device
        )

    def fetch(self, key: Key) -> Buffer:
        self._fetched[key] = buffer = self._upload(key)
        return buffer

    def split(self, key: Key, placement: Placement) -> Buffer:
        if (key, placement) not in self._split:  # specialisations share it
            tensor, client = self.tensors[key], self._backend.client
            value = tensor.read() if callable(tensor.content) else tensor.content
            self._split[key, placement] = placement.convert(client, value, "a weight").wait()
        self._fetched[key] = buffer = self._split[key, placement]
        return buffer

    def let_go(self, used: Iterable[Buffer]) -> None:
        """Stops holding the others. They can still be read, from where they came from."""
        kept = set(map(id, used))
        for key, tensor in self.tensors.items():
            if callable(tensor.content):
                continue
            if (buffer := self._fetched.get(key)) is not None and id(buffer) in kept:
                self.tensors[key] = tensor._replace(content=buffer)
            else:
                self.tensors[key] = tensor._replace(content=_borrowed(tensor.content))

    def _upload(self, key: Key) -> Buffer:
        tensor = self.tensors[key]
        if isinstance(tensor.content, Buffer) and self.is_resident(key):
            arguments.check_buffer(tensor.content, "a weight", self._device)
            return tensor.content
        if not callable(tensor.content):
            return self._put(tensor.content)
        in_place = self._device._dlpack == dlpack.HOST and BY_DTYPE[tensor.dtype].bits >= 8
        if not in_place or tensor.nbytes < IN_PLACE_BYTES:
            return self._put(tensor.read()).wait()
        # Zeros that are only read take no memory, and nobody else has the buffer yet.
        buffer = self._put(np.zeros(tensor.shape, tensor.dtype))
        memory = (ctypes.c_char * tensor.nbytes).from_address(buffer._pin())
        try:
            tensor.content(np.frombuffer(memoryview(memory), tensor.dtype).reshape(tensor.shape))
        finally:
            buffer._unpin()
        return buffer

    def fetch_all(self) -> dict[Key, Buffer]:
        """Also keeps them on the device from now on."""
        buffers = {}
        with progress("Loading weights", sum(map(self.nbytes, self.tensors))) as advance:
            for key, tensor in self.tensors.items():
                buffers[key] = self.fetch(key)
                self.tensors[key] = tensor._replace(content=buffers[key])
                advance(tensor.nbytes)
        return buffers

    def _put(self, value: object) -> Buffer:
        return self._backend.put(value, self._device, "a weight")


def _borrowed(content: Array | Buffer) -> Callable[[Array], None]:
    def checksum(value: Array | Buffer) -> int:  # a Buffer cannot change
        is_array = isinstance(value, np.ndarray)
        return zlib.crc32(np.ravel(value).view(np.uint8).data) if is_array else 0

    reference, expected = weakref.ref(content), checksum(content)

    def read_into(array: Array) -> None:
        if (value := reference()) is None or checksum(value) != expected:
            raise LoadError(
                "the model keeps its weights only in a prepared form, and the arrays that it was "
                "given have changed or gone. Keep them until it is saved, or load from a file"
            )
        array[...] = np.asarray(value)

    return read_into
