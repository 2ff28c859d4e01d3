"""A plugin's client and programs. Transfers and launches are in the C extension."""

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

import numpy as np

from pjrtctx._drivers import _native, dlpack
from pjrtctx._drivers.buffer import Buffer
from pjrtctx._drivers.device import Device
from pjrtctx._drivers.interface import (
    ALIGNMENT,
    Bound,
    Client,
    DeviceFacts,
    Launcher,
    Program,
    Reader,
)
from pjrtctx._drivers.pjrt import executables, views
from pjrtctx._drivers.pjrt.api import SLOTS, Api, address, ffi, read_values, text
from pjrtctx._process import forking
from pjrtctx._types.dtypes import BY_DTYPE, ELEMENT_TYPES, Array
from pjrtctx._types.errors import CompileError, ExecutionError, PlatformUnavailable
from pjrtctx._types.spec import Signature

T = TypeVar("T")

LEAST_COPIED_ON_DEVICE = 2**18  # bytes, below which an H100 is as quick by way of the host

_BUFFER_TYPES = ffi.typeof("enum Buffer_Type").relements
_ELEMENT_TYPES = {t.dtype: _BUFFER_TYPES[f"Buffer_Type_{t.pjrt}"] for t in ELEMENT_TYPES}


class PjrtBuffer(_native.Buffer, Buffer):
    __slots__ = ("__weakref__",)


class PjrtClient(_native.Client, Client):
    def __init__(self, api: Api, handle: Any, callbacks: object, streams: Any) -> None:
        self.refusal = "the client could not be created"
        self._api, self._handle, self._callbacks = api, handle, callbacks
        self._streams = ffi.cast("Stream_Extension *", streams)
        self._executables: set[Any] = set()
        self._twins: list[Client] = []
        self._lent: list[Array] = []  # to buffers that are gone, but that a run may still read
        self._devices: dict[int, Any] = {}
        self._own_streams: dict[int, int] = {}
        self._reader: Reader | None = None
        named = api.call("Client_PlatformName", PlatformUnavailable, client=handle)
        self._is_cpu = self.adopts = text(named.platform_name, named.platform_name_size) == "cpu"
        functions = {
            SLOTS[name]: (function, api.struct_size(f"{name}_Args"))
            for name, function in api.addresses.items()
        }
        _native.Client.__init__(
            self,
            address(handle),
            functions,
            api.struct_size("ExecuteOptions"),
            _ELEMENT_TYPES,
            PjrtBuffer,
            self._is_cpu,
        )
        Client.__init__(self)
        self._release_code()

    def _release_code(self) -> None:
        if self._is_cpu:
            _native.release_code(self._api.addresses["Client_Create"])

    def devices(self) -> list[DeviceFacts]:
        with self.in_use():
            here = self._ask("Client_AddressableDevices", client=self._handle)
            local = ffi.unpack(here.addressable_devices, here.num_addressable_devices)
            every = self._ask("Client_Devices", client=self._handle)
            return [
                self._describe(d, d in local) for d in ffi.unpack(every.devices, every.num_devices)
            ]

    def _describe(self, device: Any, is_local: bool) -> DeviceFacts:
        description = self._ask("Device_GetDescription", device=device).device_description
        facts = describe_device(self._api, description)._replace(is_local=is_local)
        self._devices[facts.id] = device
        if not is_local or "Device_LocalHardwareId" not in self._api.addresses:
            return facts
        return facts._replace(
            ordinal=self._ask("Device_LocalHardwareId", device=device).local_hardware_id
        )

    def _ask(self, function: str, **fields: Any) -> Any:
        return self._api.call(function, PlatformUnavailable, **fields)

    def memory_stats(self, device_id: int) -> dict[str, int]:
        with self.in_use(), suppress(ExecutionError):  # which is how a plugin says it has none
            device = self._devices[device_id]
            stats = self._api.call("Device_MemoryStats", ExecutionError, device=device)
            optional = (name for name in dir(stats) if getattr(stats, f"{name}_is_set", False))
            return {name: getattr(stats, name) for name in ("bytes_in_use", *optional)}
        return {}

    def version(self) -> str:
        with self.in_use(), suppress(ExecutionError):
            told = self._api.call("Client_PlatformVersion", ExecutionError, client=self._handle)
            return text(told.platform_version, told.platform_version_size)
        return ""

    def allow_overlap(self, create_client: Callable[[], Client], count: int) -> None:
        self._create_twin, self.twin_count = create_client, count if self._is_cpu else 0
        self.survives_fork = self._is_cpu

    def open_twin(self) -> Client:
        self._twins.append(twin := self._create_twin())
        twin.devices()
        twin.allow_overlap(self._create_twin, 0)
        return twin

    def _revive(self) -> None:
        """Becomes a new client of the plugin, whose buffers lie in the memory of the old ones."""
        new = cast(PjrtClient, self._create_twin())
        new.devices()
        new.refusal = "another client has taken its handle"
        self._handle, self._devices, self._executables = new._handle, new._devices, set()
        for buffer, start in self._restart(address(new._handle)):
            buffer._swap_handles(self._over(start, buffer))

    def _over(self, start: int, like: Buffer) -> Buffer:
        count, bits = math.prod(like.shape), BY_DTYPE[like.dtype].bits
        if count and bits >= 8:
            memory = (ctypes.c_char * (count * like.dtype.itemsize)).from_address(start)
            array = np.frombuffer(memoryview(memory), like.dtype).reshape(like.shape)
            return self.upload(array, like.device, borrows=True).wait()
        copy = self.upload(np.zeros(like.shape, like.dtype), like.device).wait()
        if count:  # of elements that XLA packs, and so cannot borrow
            ctypes.memmove(copy._pin(), start, -(-count * bits // 8))
            copy._unpin()
        return copy

    def _address_of(self, device: Device) -> int:
        return address(self._devices[device._id])

    def upload(self, array: Array, device: Device, borrows: bool = False) -> Buffer:
        self.check_open()  # which gives a forked child its devices
        buffer: Buffer = self._upload(array, array.shape, device, self._address_of(device), borrows)
        return buffer

    def adopt(self, array: Array, device: Device) -> Buffer:
        if not self.adopts or array.ctypes.data % ALIGNMENT:
            return super().adopt(array, device)
        buffer = self.upload(array, device, borrows=True).wait()
        weakref.finalize(buffer, self._take_back, array).atexit = False
        return buffer

    def _take_back(self, array: Array) -> None:
        self._lent.append(array)
        if not self.leaked and not self._has_work():
            self._lent.clear()

    def read_with(self, read: Reader) -> None:
        if self._streams:
            self._reader, self.has_reader = read, True

    def _read(self, device: Device, address: int, array: Array) -> None:
        """Called by the extension, for contents that are complete."""
        assert self._reader and device._dlpack
        self._reader(device._dlpack[1], address, array, self._stream(device))

    def _stream(self, device: Device) -> int:
        if device._id not in self._own_streams:
            handle = self._devices[device._id]
            self._own_streams[device._id] = views.stream_of(self._api, self._streams, handle)
        return self._own_streams[device._id]

    def copy_in(self, producer: Any, device: Device) -> Buffer | Array | None:
        if not self._reader or not device._dlpack:
            return None
        api, handle = self._api, self._devices[device._id]
        with self.in_use():
            stream = self._stream(device)
            if not (loan := dlpack.borrow(producer, device._dlpack, stream)):
                return None
            is_small = math.prod(loan.shape) * loan.dtype.itemsize < LEAST_COPIED_ON_DEVICE
            if is_small or loan.address % dlpack.ALIGNMENT:
                self._read(device, loan.address, array := np.empty(loan.shape, loan.dtype))
                return array
            element = _ELEMENT_TYPES[loan.dtype]
            with views.copying(api, self._handle, handle, stream, loan, element) as copy:
                buffer: Buffer = self._adopt(address(copy), loan.shape, loan.dtype, device)
                return buffer.wait()  # after which the producer may change its tensor

    def bind(self, buffers: Sequence[Buffer]) -> object:
        specs = tuple((each.shape, each.dtype, each.device, 0, each, False) for each in buffers)
        return _native.Launcher(self, None, 0, 1, specs, len(specs))  # which is never started

    def compile(self, bytecode: bytes, options: bytes, devices: Sequence[Device]) -> Program:
        with self.in_use():
            handle = executables.compile(
                self._api, "Client_Compile", bytecode, options, client=self._handle
            )
            return PjrtProgram(self, handle, devices)

    def deserialize(self, native: bytes, options: bytes, devices: Sequence[Device]) -> Program:
        with self.in_use():
            return PjrtProgram(self, self._load(native), devices, native if self._is_cpu else None)

    def _load(self, native: bytes) -> Any:
        loaded = self._api.call(
            "Executable_DeserializeAndLoad",
            CompileError,
            client=self._handle,
            serialized_executable=ffi.from_buffer(native),
            serialized_executable_size=len(native),
        )
        self._release_code()
        return loaded.loaded_executable

    def _take_status(self, error: int) -> tuple[str, str]:
        """Called by the extension."""
        return self._api.take_status(ffi.cast("void *", error))

    def _release(self, executable: Any) -> None:
        # Whoever takes the handle out of the set destroys it: its program, or close.
        if not self.leaked:
            with suppress(KeyError, ExecutionError):
                self._executables.remove(executable)
                self._api.call("LoadedExecutable_Destroy", ExecutionError, executable=executable)

    def _destroy(self) -> None:
        for twin in self._twins:
            twin.close()
        for executable in list(self._executables):
            self._release(executable)
        self._destroy_handles()


class PjrtProgram(Program):
    def __init__(
        self,
        client: PjrtClient,
        handle: Any,
        devices: Sequence[Device],
        native: bytes | None = None,
    ) -> None:
        self._client, self._handle, self._devices = client, handle, devices
        self._native = native  # a program that was deserialized cannot be serialized again
        self._local = [device for device in devices if device.is_local]
        self._reloading = forking.Lock()
        client._executables.add(handle)

    def _address(self) -> int:
        """Returns its handle, for which a forked child must load it again."""
        with self._client.in_use(), self._reloading:
            if self._handle not in self._client._executables:
                self._native = self.serialize()
                self._handle = self._client._load(self._native)
                self._client._executables.add(self._handle)
        return address(self._handle)

    def launcher(self, signature: Signature, bound: Bound) -> Launcher:
        donated, handle = set(signature.donated), self._address()
        places = [(device, self._client._address_of(device)) for device in self._local]
        inputs = [
            (spec.shape, spec.dtype, *place, bound[at][n] if at in bound else None, at in donated)
            for n, place in enumerate(places)
            for at, spec in enumerate(signature.inputs)
        ]
        outputs = (
            (s.shape, s.dtype, *place, None, False) for place in places for s in signature.outputs
        )
        specs = (*inputs, *outputs)
        return _native.Launcher(self._client, self, handle, len(places), specs, len(inputs))

    def shardings(self) -> tuple[list[bytes], list[bytes]]:
        return self._ask(executables.shardings)

    def serialize(self) -> bytes:
        return self._native or self._ask(executables.serialize)

    def statistics(self) -> dict[str, Any]:
        return self._ask(executables.statistics)

    def _ask(self, question: Callable[[Api, Any], T]) -> T:
        api = self._client._api
        with self._client.in_use():
            handle = api.call(
                "LoadedExecutable_GetExecutable", CompileError, loaded_executable=self._handle
            ).executable
            try:
                return question(api, handle)
            finally:
                api.call("Executable_Destroy", CompileError, executable=handle)

    def __del__(self) -> None:
        # Once a close has begun, it destroys the programs. At exit every client is closed, and
        # the modules that the rest of this method needs may already be gone.
        if self._client.refusal is None and not self._client.leaked:
            with suppress(PlatformUnavailable), self._client.in_use():
                self._client._release(self._handle)


def describe_device(api: Api, description: Any) -> DeviceFacts:
    def ask(what: str) -> Any:
        return api.call(
            f"DeviceDescription_{what}", PlatformUnavailable, device_description=description
        )

    id, kind, attributes = ask("Id").id, ask("Kind"), {}
    if "DeviceDescription_Attributes" in api.addresses:
        listed = ask("Attributes")
        attributes = read_values(listed.attributes, listed.num_attributes)
    return DeviceFacts(
        id,
        id,
        text(kind.device_kind, kind.device_kind_size),
        attributes,
        ask("ProcessIndex").process_index,
    )
