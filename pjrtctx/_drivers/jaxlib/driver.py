"""jaxlib's CPU client, as a driver."""

import functools
import threading
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType
from typing import Any

from pjrtctx._drivers.device import Device
from pjrtctx._drivers.interface import Client, DeviceFacts, Driver, Plugin, Program
from pjrtctx._drivers.jaxlib import internals
from pjrtctx._drivers.jaxlib.buffer import JaxlibBuffer, is_over, raising, translated
from pjrtctx._drivers.jaxlib.internals import RawArray
from pjrtctx._drivers.jaxlib.program import JaxlibProgram
from pjrtctx._types.dtypes import Array
from pjrtctx._types.errors import CompileError, ExecutionError, PlatformUnavailable
from pjrtctx._types.options import PluginOption

MAX_IN_FLIGHT = 30  # with 32, XLA blocks inside a launch, where Ctrl-C cannot reach


@functools.cache
def load() -> Driver:
    return JaxlibDriver()


class JaxlibDriver(Driver):
    def __init__(self) -> None:
        self.plugin = Plugin("jaxlib", None, MappingProxyType(internals.versions()), ("ffi",))

    def create_client(self, options: Mapping[str, PluginOption], job: Any) -> Client:
        count = options.get("cpu_device_count")
        with raising(PlatformUnavailable):
            return JaxlibClient(internals.make_client(count if isinstance(count, int) else 1, job))

    def register_ffi(self, name: str, handler: int, platform: str) -> None:
        with suppress(internals.Failure):  # like a plugin, which drops what it does not like
            internals.register_ffi(name, handler)


class JaxlibClient(Client):
    def __init__(self, raw: internals.RawClient) -> None:
        super().__init__()
        self._raw = raw
        self._devices = {device.id: device for device in raw.devices()}
        self._places = {id: internals.place(device) for id, device in self._devices.items()}
        self._owned: weakref.WeakSet[JaxlibBuffer | JaxlibProgram] = weakref.WeakSet()
        self._in_flight: deque[RawArray] = deque()  # a result of each unfinished run
        self.lock = threading.RLock()  # for bookkeeping; never held over a wait

    def devices(self) -> list[DeviceFacts]:
        return [
            DeviceFacts(
                id,
                id,
                d.device_kind,
                {},
                d.process_index,
                d.process_index == self._raw.process_index(),
            )
            for id, d in self._devices.items()
        ]

    def memory_stats(self, device_id: int) -> dict[str, int]:
        with self.in_use():
            return dict(self._devices[device_id].memory_stats() or {})

    def upload(self, array: Array, device: Device, borrows: bool = False) -> "JaxlibBuffer":
        with self.in_use(), raising(ExecutionError):
            raw = self.upload_raw(array, device)
            return JaxlibBuffer(self, raw, array.shape, array.dtype, device)

    def upload_raw(self, array: Array, device: Device) -> RawArray:
        return internals.upload(array, self._places[device._id])

    def compile(self, bytecode: bytes, options: bytes, devices: Sequence[Device]) -> Program:
        with self.in_use(), raising(CompileError):
            raw = internals.compile(self._raw, bytecode, options, self.raw_devices(devices))
            return JaxlibProgram(self, raw, devices)

    def deserialize(self, native: bytes, options: bytes, devices: Sequence[Device]) -> Program:
        with self.in_use(), raising(CompileError):
            raw = internals.deserialize(self._raw, native, options, self.raw_devices(devices))
            return JaxlibProgram(self, raw, devices)

    def version(self) -> str:
        return ""

    def bind(self, buffers: Sequence[Any]) -> object:
        binding = _Binding()
        for buffer in buffers:
            buffer._bind(binding)
        return binding

    def raw_devices(self, devices: Sequence[Device]) -> tuple[internals.RawDevice, ...]:
        return tuple(self._devices[device._id] for device in devices)

    def own(self, resource: "JaxlibBuffer | JaxlibProgram") -> None:
        with self.lock:
            self._owned.add(resource)

    def wait_for(self, array: RawArray) -> None:
        try:
            array.block_until_ready()  # which looks for signals
        except internals.Failure as failure:
            raise translated(failure, ExecutionError) from None
        except KeyboardInterrupt:
            self.abandoned = True
            raise
        finally:
            self._has_work()

    def download(self, array: RawArray) -> Array:
        self.wait_for(array)
        try:
            return internals.download(array)
        except internals.Failure as failure:
            raise translated(failure, ExecutionError) from None

    def track(self, result: RawArray) -> None:
        with self.lock:
            self._in_flight.append(result)

    def make_room(self) -> None:
        while self._has_work() and len(in_flight := self._in_flight.copy()) >= MAX_IN_FLIGHT:
            try:
                self.wait_for(in_flight[0])
            except ExecutionError:
                continue  # it belongs to whoever holds that result

    def _has_work(self) -> bool:
        # Runs end in order. A result that was donated is covered by the later run that took it.
        with self.lock:
            while self._in_flight and is_over(self._in_flight[0]):
                self._in_flight.popleft()
            return bool(self._in_flight)

    def _destroy(self) -> None:
        for resource in list(self._owned):
            resource.delete()
        self._raw, self._devices, self._places = None, {}, {}


class _Binding:
    pass
