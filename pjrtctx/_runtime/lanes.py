"""Lets runs from different threads go side by side on a CPU.

The plugin makes each run wait for the one before it on its device. A run that would wait for
another thread's goes to a lane instead: a hidden client of the same plugin, which loads the same
native code and reads the same weights where they lie. Lanes are made only when they are needed, so
a program with one thread never has any. More devices in the first client would also work, but they
enlarge its thread pool beyond the number of cores.
"""

import ctypes
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np

from pjrtctx._drivers.buffer import Buffer
from pjrtctx._drivers.device import Device
from pjrtctx._drivers.interface import Bound, Client, Launcher, Program
from pjrtctx._types.dtypes import BY_DTYPE
from pjrtctx._types.errors import CompileError, PlatformUnavailable
from pjrtctx._types.spec import Signature

_is_deleted = attrgetter("_deleted")


class Lane:
    def __init__(self) -> None:
        self.lock = threading.Lock()  # held for the whole of a run
        self.client: Client | None = None


class Overflow:
    """Runs one program on a free lane. It returns NotImplemented if the run had better wait."""

    def __init__(
        self,
        client: Client,
        lanes: Sequence[Lane],
        program: Program,
        device: Device,
        signature: Signature,
        bound: Bound,
    ) -> None:
        self._client, self._lanes, self._program = client, lanes, program
        self._device, self._signature = device, signature
        self._weights = {at: buffer for at, (buffer,) in bound.items()}
        self._launchers: dict[Lane, Launcher] = {}

    def __call__(self, arguments: tuple[Any, ...]) -> Any:
        buffers = [each for each in arguments if isinstance(each, Buffer)]
        if any(each.device is not self._device or each._is_split for each in buffers):
            return None
        if any(map(_is_deleted, (*buffers, *self._weights.values()))):
            return None
        arrays = tuple(np.asarray(each) if isinstance(each, Buffer) else each for each in arguments)
        with self._client.in_use():
            for lane in (*self._launchers, *self._lanes):  # first those that have the program
                if lane.lock.acquire(blocking=False):
                    try:
                        launcher = self._launchers.get(lane) or self._load(lane)
                        return launcher.run(arrays) if launcher else NotImplemented
                    except KeyboardInterrupt:
                        self._client.abandoned = True
                        raise
                    finally:
                        lane.lock.release()
        return NotImplemented

    def _load(self, lane: Lane) -> Launcher | None:
        with suppress(CompileError, PlatformUnavailable):
            lane.client = lane.client or self._client.open_twin()
            device = replace(self._device, _client=lane.client)
            program = lane.client.deserialize(self._program.serialize(), b"", [device])
            views = {
                at: [_view(weight, lane.client, device)] for at, weight in self._weights.items()
            }
            self._launchers[lane] = program.launcher(self._signature, views)
        return self._launchers.get(lane)


def _view(weight: Buffer, client: Client, device: Device) -> Buffer:
    size = int(np.prod(weight.shape)) * weight.dtype.itemsize
    if not size or BY_DTYPE[weight.dtype].bits < 8:  # which NumPy and XLA lay out differently
        return client.upload(np.asarray(weight), device)
    memory = (ctypes.c_char * size).from_address(weight._pin())
    array = np.frombuffer(memoryview(memory), weight.dtype).reshape(weight.shape)
    view = client.upload(array, device, borrows=True)
    weakref.finalize(view, weight._unpin).atexit = False
    return view
