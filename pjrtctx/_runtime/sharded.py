"""Arrays that are split over several devices, and launches that take them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from pjrtctx._drivers.buffer import Buffer, Shard
from pjrtctx._drivers.device import Device
from pjrtctx._drivers.interface import Client, Launcher
from pjrtctx._runtime import arguments
from pjrtctx._types.dtypes import Array, DType
from pjrtctx._types.errors import ArgumentError, ExchangeError
from pjrtctx._types.spec import TensorSpec, Tiling, describe

Index = tuple[slice, ...]


@dataclass(frozen=True)
class Placement:
    """Which part of an array each of a program's devices has."""

    shape: tuple[int, ...]
    dtype: DType
    tiling: Tiling
    devices: tuple[Device, ...]
    stacked: bool  # the first axis counts replicas, whose own arrays lack it

    @cached_property
    def block(self) -> tuple[int, ...]:
        """Where an axis does not divide evenly, the last blocks are padded."""
        return tuple(
            -(-size // count) for size, count in zip(self.shape, self.tiling.tiles, strict=True)
        )

    @cached_property
    def local(self) -> list[tuple[Device, Index]]:
        places = zip(self.devices, self.tiling.cells, strict=True)
        return [(device, self._index(cell)) for device, cell in places if device.is_local]

    def _index(self, cell: int) -> Index:
        at = map(int, np.unravel_index(cell, self.tiling.tiles)) if self.shape else ()
        axes = zip(at, self.block, self.shape, strict=True)
        return tuple(
            slice(min(n * step, size), min(n * step + step, size)) for n, step, size in axes
        )

    def part_of(self, spec: TensorSpec) -> TensorSpec:
        return spec._replace(shape=self.block[self.stacked :])

    def put(self, client: Client, read: Callable[[Index], Any], what: str) -> "ShardedBuffer":
        """`read` gives each part that this process needs."""
        parts = []
        for device, index in self.local:
            shape = tuple(each.stop - each.start for each in index)
            part = arguments.on_host(
                read(index), TensorSpec(what, shape, self.dtype), f"a part of {what}"
            )
            if shape != self.block:
                part, unpadded = np.zeros(self.block, self.dtype), part
                part[tuple(map(slice, shape))] = unpadded
            parts.append(client.upload(part.reshape(self.block[self.stacked :]), device))
        return ShardedBuffer(self, parts)

    def convert(self, client: Client, value: Any, what: str) -> "ShardedBuffer":
        """A value that is split in another way goes by way of the host."""
        if isinstance(value, ShardedBuffer) and value._placement == self:
            arguments.check_buffer(value, what, value.device)
            return value
        if callable(value):
            return self.put(client, value, what)
        spec = TensorSpec(what, self.shape, self.dtype)
        whole = arguments.on_host(value, spec, what)
        return self.put(client, lambda index: whole[index], what)


class ShardedBuffer(Buffer):
    """`device` is the first of this process's devices that have a part of it."""

    _is_split = True

    def __init__(self, placement: Placement, parts: Sequence[Buffer]) -> None:
        self._placement, self._parts = placement, parts
        self.shape, self.dtype, self.device = placement.shape, placement.dtype, parts[0].device

    @property
    def _deleted(self) -> bool:  # type: ignore[override]
        return any(part._deleted for part in self._parts)

    @property
    def shards(self) -> tuple[Shard, ...]:
        local = zip(self._placement.local, self._parts, strict=True)
        return tuple(Shard(index, part) for (_, index), part in local)

    def is_ready(self) -> bool:
        return all(part.is_ready() for part in self._parts)

    def wait(self) -> Self:
        for part in self._parts:
            part.wait()
        return self

    def delete(self) -> None:
        for part in self._parts:
            part.delete()

    def _download(self) -> Array:
        arguments.check_buffer(self, repr(self), self.device)
        places = zip(self._placement.tiling.cells, self._placement.devices, strict=True)
        local = [cell for cell, device in places if device.is_local]
        distinct = dict(zip(local, self.wait().shards, strict=True))
        if len(distinct) < len({*self._placement.tiling.cells}):
            raise ArgumentError(f"other processes have parts of {self!r}; read its .shards")
        whole = np.empty(self.shape, self.dtype)
        for index, part in distinct.values():
            block = part._download().reshape(self._placement.block)
            whole[index] = block[tuple(slice(each.stop - each.start) for each in index)]
        return whole

    def _pin(self) -> int:
        raise ExchangeError(f"{self!r} has no one address; use its .shards, or np.asarray")

    def _unpin(self) -> None:
        pass

    def __repr__(self) -> str:
        devices = ", ".join(map(str, self._placement.devices))
        return f"Buffer({describe(self.shape, self.dtype)} on {devices})"


class ShardedLauncher(Launcher):
    """Over a launcher that takes, and gives, all of each device's arrays in turn."""

    def __init__(
        self, launcher: Launcher, inputs: Sequence[Placement], outputs: Sequence[Placement]
    ) -> None:
        self._launcher, self._inputs, self._outputs = launcher, inputs, outputs

    def start(self, args: tuple[Any, ...], /) -> tuple[Buffer, ...] | None:
        if len(args) != len(self._inputs):
            return None
        for value, placement in zip(args, self._inputs, strict=True):
            if type(value) is not ShardedBuffer or not (
                value._placement is placement or value._placement == placement
            ):
                return None
        by_device = zip(*[value._parts for value in args], strict=True)
        results = self._launcher.start(tuple([part for parts in by_device for part in parts]))
        if results is None:
            return None
        count = len(self._outputs)
        return tuple(
            [ShardedBuffer(each, results[at::count]) for at, each in enumerate(self._outputs)]
        )
