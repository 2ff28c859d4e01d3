"""Buffers that have more room than their shape needs, and how to change that room."""

import ctypes
import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache, lru_cache
from typing import Self, cast

import numpy as np

from pjrtctx._drivers.buffer import Buffer
from pjrtctx._process import forking, records
from pjrtctx._runtime.backend import Backend
from pjrtctx._runtime.cache import digest
from pjrtctx._runtime.compiler import Compiler
from pjrtctx._runtime.executable import Executable
from pjrtctx._runtime.source import Recipe
from pjrtctx._types.dtypes import Array, DType
from pjrtctx._types.options import CompileOptions
from pjrtctx._types.spec import corner

Shape = tuple[int, ...]

MAX_RESIZERS, MAX_REMEMBERED = 256, 1024
COMPILE_SECONDS = 0.1
THREAD_BYTES, MAX_THREADS = 2**20, 4  # one core cannot copy as fast as memory allows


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
        copy_all([(array := np.empty(self.shape, self.dtype), self)])
        return array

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
    return buffer.device.target == "cpu" and is_plain and 0 not in buffer.shape


@lru_cache(MAX_REMEMBERED)
def _memory(address: int, shape: Shape, dtype: DType) -> Array:
    size = math.prod(shape) * dtype.itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def copy_all(pairs: Sequence[tuple[Buffer | Array, Buffer | Array]], threads: int = 1) -> None:
    """Writes each value to the start of an array, or of an addressable Buffer of our own."""
    pinned, parts = [], []

    def contents(x: Buffer | Array) -> Array:
        if isinstance(x, np.ndarray) or not is_addressable(x):
            return np.asarray(x)
        address = x._pin()
        pinned.append(x)
        return _memory(address, x.shape, x.dtype)

    def copy(share: Sequence[tuple[Array, Array]]) -> None:
        for target, source in share:
            target[...] = source

    try:
        for target, value in pairs:
            part = corner(value.shape)
            parts.append((contents(target)[part], contents(getattr(value, "whole", value))[part]))
        count = min(sum(source.nbytes for _, source in parts) // THREAD_BYTES, threads, MAX_THREADS)
        shares, others = [parts[at :: max(count, 1)] for at in range(max(count, 1))], []
        try:
            with suppress(RuntimeError):  # no thread starts while Python exits
                while len(shares) > 1:
                    others.append(_copiers().submit(copy, shares[-1]))
                    shares.pop()
            copy([pair for share in shares for pair in share])
        finally:
            wait(others)
    finally:
        for each in pinned:
            each._unpin()


@cache
def _copiers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, "pjrtctx-copy")


forking.in_child(_copiers.cache_clear)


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
    copy_all([(array := np.zeros(extents, buffer.dtype), buffer)])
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
