"""Buffers that have more room than their shape needs, and how to change that room."""

import ctypes
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Self, cast

import numpy as np

from pjrtctx._drivers._native import copy_corners, swap_allocator
from pjrtctx._drivers.buffer import Buffer
from pjrtctx._kernels import copies as kernels
from pjrtctx._kernels.native import INSTRUCTION_SET
from pjrtctx._process import records
from pjrtctx._runtime.backend import Backend
from pjrtctx._runtime.cache import digest
from pjrtctx._runtime.compiler import Compiler
from pjrtctx._runtime.executable import Executable
from pjrtctx._runtime.source import Recipe
from pjrtctx._types.dtypes import Array, DType
from pjrtctx._types.options import CompileOptions
from pjrtctx._types.spec import corner

Shape = tuple[int, ...]
Copy = tuple[Buffer | Array, Buffer | Array, Shape]  # a target, a source, and the part to copy

MAX_RESIZERS, MAX_REMEMBERED = 256, 1024
COMPILE_SECONDS = 0.1


class PaddedBuffer(Buffer):
    """The part of `whole` that starts at its first element, and has this shape."""

    def __init__(self, backend: Backend, whole: Buffer, shape: Shape) -> None:
        self._backend, self.whole, self.shape = backend, whole, shape
        self.dtype, self.device = whole.dtype, whole.device
        self._exported: list[Buffer] = []  # the first is the compact copy that DLPack shares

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
        for each in self._exported:
            each.delete()

    def _download(self) -> Array:
        return downloaded([self.whole], [self.shape], 1)[0]

    def _compact(self) -> Buffer:
        return resized(self._backend, self, self.shape)

    def _pin(self) -> int:
        self.whole.wait()
        if not self._exported:
            self._exported.append(self._compact())
        return self._exported[0]._pin()

    def _unpin(self) -> None:
        self._exported[0]._unpin()


def unwrapped(buffer: Buffer) -> Buffer:
    return buffer.whole if isinstance(buffer, PaddedBuffer) else buffer


def is_addressable(buffer: Buffer) -> bool:
    """Returns whether NumPy can use a Buffer's memory. Types of under a byte are packed there."""
    is_plain = buffer.dtype.isbuiltin == 1 or buffer.dtype.itemsize > 1
    is_here = buffer.device.target == "cpu" and len(buffer.shards) == 1
    return is_here and is_plain and 0 not in buffer.shape


def copy_all(copies: list[Copy], threads: int = 1) -> None:
    """Copies the start of each source to that of an array, or of an addressable Buffer of ours."""
    if INSTRUCTION_SET:
        copies = copy_corners(copies, partial(kernels.copy, threads))
    for target, source, shape in copies:
        with _memory_of(target) as room, _memory_of(source) as values:
            room[corner(shape)] = values[corner(shape)]


@contextmanager
def _memory_of(x: Buffer | Array) -> Iterator[Array]:
    if isinstance(x, np.ndarray) or not is_addressable(x):
        yield np.asarray(x)
        return
    memory = (ctypes.c_char * (math.prod(x.shape) * x.dtype.itemsize)).from_address(x._pin())
    try:
        yield np.frombuffer(memory, x.dtype).reshape(x.shape)
    finally:
        x._unpin()


def downloaded(wholes: Sequence[Buffer], shapes: Sequence[Shape], threads: int) -> list[Array]:
    """Returns the start of each Buffer, in memory that earlier results have given back."""
    allocator = swap_allocator(None)
    try:
        arrays = [np.empty(shape, x.dtype) for x, shape in zip(wholes, shapes, strict=True)]
    finally:
        swap_allocator(allocator)
    copy_all(list(zip(arrays, wholes, shapes, strict=True)), threads)
    return arrays


def resized(backend: Backend, buffer: Buffer, extents: Shape) -> Buffer:
    """Returns a new Buffer that starts with these values.

    On an accelerator that takes a program for each pair of shapes. The values go by way of the host
    until that has cost about as much as compiling the program does.
    """
    whole, spent = unwrapped(buffer), backend.resizing_seconds
    key = whole.shape, extents, whole.dtype, whole.device
    if spent[key] >= COMPILE_SECONDS:
        return resizer(backend, whole, extents)(whole)[0]
    buffer.wait()
    start = time.perf_counter()
    copy_all([(array := np.zeros(extents, buffer.dtype), whole, buffer.shape)])
    result = backend.client.upload(array, buffer.device)
    if buffer.device.target != "cpu":
        if len(spent) >= MAX_REMEMBERED:
            spent.clear()
        spent[key] += time.perf_counter() - start
    return result


def resizer(backend: Backend, whole: Buffer, extents: Shape) -> Executable:
    key = whole.shape, extents, whole.dtype, whole.device
    if (executable := backend.resizers.get(key)) is None:
        compiler = Compiler(backend, (whole.device,), CompileOptions(optimize=False))
        source = _Resizing(whole.shape, extents, whole.dtype)
        info, program, *_ = compiler.compile(source, compiler.spec())
        executable = Executable(backend, program, info, (whole.device,), [], [], {})
        if len(backend.resizers) >= MAX_RESIZERS:
            backend.resizers.clear()
        backend.resizers[key] = executable
    return cast(Executable, executable)


class _Resizing:
    def __init__(self, old: Shape, new: Shape, dtype: DType) -> None:
        self._choices = records.encode([old, new, dtype.name])
        self.digest = digest(b"resize", self._choices.encode()).hex()

    def recipe(self) -> Recipe:
        return Recipe("pjrtctx._graph.traced.lowering:resizing", b"", self._choices)
