"""Puts weights on a device, with little more memory than they take."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pjrtctx._drivers import dlpack
from pjrtctx._drivers.buffer import Buffer
from pjrtctx._drivers.device import Device, first_local
from pjrtctx._process.progress import progress
from pjrtctx._runtime import arguments
from pjrtctx._runtime.backend import Backend
from pjrtctx._types.dtypes import BY_DTYPE, Array, DType
from pjrtctx._types.errors import LoadError
from pjrtctx._weights.tensor import Tensor

IN_PLACE_BYTES = 2**18  # from this size on, a second copy in memory is worth avoiding


def is_resident(tensor: Tensor, device: Device) -> bool:
    """Returns whether the tensor is a Buffer that a program on `device` can read as it is."""
    content = tensor.content
    return isinstance(content, Buffer) and not content._is_split and content.device is device


def check_room(backend: Backend, tensors: Mapping[Any, Tensor], devices: Sequence[Device]) -> None:
    """Refuses weights that the devices cannot hold, before any of them is read."""
    device, total = first_local(devices), 0
    for key, tensor in tensors.items():
        if tensor.dtype not in BY_DTYPE or len(tensor.shape) > 64:
            raise LoadError(f"the weight {key!r} is of {tensor.dtype}, which PJRT cannot hold")
        if isinstance(tensor.content, Buffer) and is_resident(tensor, device):
            arguments.check_buffer(tensor.content, "a weight", device)
        else:
            total += tensor.nbytes
    free = backend.target.free_memory(device) if total else None
    if free is not None and total > free * len(devices):
        raise LoadError(
            f"the weights take {total / 2**20:,.0f} MiB, and {device} has "
            f"{free / 2**20:,.0f} MiB free. Use a narrower dtype, or more devices"
        )


def upload_all(
    backend: Backend, tensors: Mapping[str, Tensor], device: Device
) -> dict[str, Buffer]:
    check_room(backend, tensors, [device])
    buffers = {}
    with progress("Loading weights", sum(each.nbytes for each in tensors.values())) as advance:
        for name, tensor in tensors.items():
            buffers[name] = upload(backend, tensor, device)
            advance(tensor.nbytes)
    return buffers


def upload(backend: Backend, tensor: Tensor, device: Device) -> Buffer:
    content = tensor.content
    if isinstance(content, Buffer) and is_resident(tensor, device):
        return content
    is_a_view = isinstance(content, np.ndarray) and not content.flags.c_contiguous
    is_plain_memory = device._dlpack == dlpack.HOST and BY_DTYPE[tensor.dtype].bits >= 8
    if (callable(content) or is_a_view) and is_plain_memory and tensor.nbytes >= IN_PLACE_BYTES:
        write = content if callable(content) else lambda array: np.copyto(array, content)
        return _filled(backend, tensor.shape, tensor.dtype, device, write)
    return backend.put(tensor.read(), device, "a weight").wait()


def _filled(
    backend: Backend,
    shape: tuple[int, ...],
    dtype: DType,
    device: Device,
    write: Callable[[Array], None],
) -> Buffer:
    """Writes straight into a new buffer's memory, which nobody else has seen yet."""
    zeros = np.zeros(shape, dtype)  # which take no memory, since they are only read
    buffer = backend.put(zeros, device, "a weight")
    memory = (ctypes.c_char * zeros.nbytes).from_address(buffer._pin())
    try:
        write(np.frombuffer(memoryview(memory), dtype).reshape(shape))
    finally:
        buffer._unpin()
    return buffer
