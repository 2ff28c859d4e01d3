"""Buffers that have more room than their shape needs, and how to change that room."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Self

import numpy as np

from pjrtctx._drivers.buffer import Buffer
from pjrtctx._process import records
from pjrtctx._runtime.backend import Backend
from pjrtctx._runtime.cache import digest
from pjrtctx._runtime.compiler import Compiler
from pjrtctx._runtime.executable import Executable
from pjrtctx._runtime.source import Recipe
from pjrtctx._types.dtypes import Array, DType
from pjrtctx._types.options import CompileOptions

Shape = tuple[int, ...]

MAX_RESIZERS = 256


class PaddedBuffer(Buffer):
    """The part of `whole` that starts at its first element, and has this shape."""

    def __init__(self, backend: Backend, whole: Buffer, shape: Shape) -> None:
        self._backend, self.whole, self.shape = backend, whole, shape
        self.dtype, self.device = whole.dtype, whole.device

    @property
    def _deleted(self) -> bool:  # type: ignore[override]
        return self.whole._deleted

    def is_ready(self) -> bool:
        return self.whole.is_ready()

    def wait(self) -> Self:
        self.whole.wait()
        return self

    def delete(self) -> None:
        self.whole.delete()
        if "_exported" in vars(self):
            self._exported.delete()

    def _download(self) -> Array:
        with contents(self.whole) as array:
            return array[corner(self.shape)].copy()

    def _compact(self) -> Buffer:
        return resized(self._backend, self, self.shape)

    @cached_property
    def _exported(self) -> Buffer:
        return self._compact()

    def _pin(self) -> int:
        self.whole.wait()
        return self._exported._pin()

    def _unpin(self) -> None:
        self._exported._unpin()


def corner(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def unwrapped(buffer: Buffer) -> Buffer:
    return buffer.whole if isinstance(buffer, PaddedBuffer) else buffer


def is_addressable(buffer: Buffer) -> bool:
    """Returns whether NumPy can use a Buffer's memory. Types of under a byte are packed there."""
    is_plain = buffer.dtype.isbuiltin == 1 or buffer.dtype.itemsize > 1
    return buffer.device.target == "cpu" and is_plain and 0 not in buffer.shape


@contextmanager
def contents(buffer: Buffer) -> Iterator[Array]:
    """Waits, and yields a Buffer's own memory if it is addressable, and otherwise a copy."""
    if not is_addressable(buffer):
        yield buffer._download()
        return
    size = math.prod(buffer.shape) * buffer.dtype.itemsize
    memory = (ctypes.c_char * size).from_address(buffer._pin())
    try:
        yield np.frombuffer(memory, buffer.dtype).reshape(buffer.shape)
    finally:
        buffer._unpin()


def copy_into(target: Array, value: Buffer | Array) -> None:
    part = corner(value.shape)
    if not isinstance(value, Buffer):
        target[part] = value
        return
    with contents(unwrapped(value)) as source:
        target[part] = source[part]


def resized(backend: Backend, buffer: Buffer, extents: Shape) -> Buffer:
    """Returns a new Buffer that starts with these values. They do not leave their device."""
    if buffer.device.target == "cpu":
        copy_into(array := np.zeros(extents, buffer.dtype), buffer)
        return backend.client.upload(array, buffer.device)
    whole = unwrapped(buffer)
    key = whole.shape, extents, whole.dtype, whole.device
    if (executable := backend.resizers.get(key)) is None:
        compiler = Compiler(backend, (whole.device,), CompileOptions(optimize=False))
        source = _Resizing(whole.shape, extents, whole.dtype)
        info, program, *_ = compiler.compile(source, compiler.spec())
        executable = Executable(backend, program, info, (whole.device,), [], [], {})
        if len(backend.resizers) >= MAX_RESIZERS:
            backend.resizers.clear()
        backend.resizers[key] = executable
    result: Buffer = executable(whole)[0]
    return result


class _Resizing:
    def __init__(self, old: Shape, new: Shape, dtype: DType) -> None:
        self._choices = records.encode([old, new, dtype.name])
        self.digest = digest(b"resize", self._choices.encode()).hex()

    def recipe(self) -> Recipe:
        return Recipe("pjrtctx._formats.onnx.lowering:resizing", b"", self._choices)
