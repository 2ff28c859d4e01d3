"""A stand-in for a client, which compiles for devices that this machine lacks.

It is for a process that ends soon after, so it frees nothing.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from pjrtctx._drivers.device import Device
from pjrtctx._drivers.interface import Client, DeviceFacts, Program
from pjrtctx._drivers.pjrt import executables
from pjrtctx._drivers.pjrt.api import Api, ffi, write_values
from pjrtctx._drivers.pjrt.client import describe_device
from pjrtctx._types.errors import PlatformUnavailable
from pjrtctx._types.options import PluginOption


def _absent(*args: Any, **keywords: Any) -> NoReturn:
    raise PlatformUnavailable("the device is not on this machine, so nothing can run on it")


class Topology(Client):
    def __init__(self, api: Api, name: str, options: Mapping[str, PluginOption]) -> None:
        values, _memory = write_values(options)
        self._api, spelled = api, ffi.from_buffer(name.encode())
        self._handle = api.call(
            "TopologyDescription_Create",
            PlatformUnavailable,
            topology_name=spelled,
            topology_name_size=len(spelled),
            create_options=values,
            num_options=len(options),
        ).topology
        super().__init__()

    def devices(self) -> list[DeviceFacts]:
        listed = self._api.call(
            "TopologyDescription_GetDeviceDescriptions", PlatformUnavailable, topology=self._handle
        )
        descriptions = (listed.descriptions[index] for index in range(listed.num_descriptions))
        return [describe_device(self._api, each) for each in descriptions]

    def compile(self, bytecode: bytes, options: bytes, devices: Sequence[Device]) -> Program:
        handle = executables.compile(self._api, "Compile", bytecode, options, topology=self._handle)
        return _Unloaded(self._api, handle)

    def memory_stats(self, device_id: int) -> dict[str, int]:
        return {}

    def version(self) -> str:
        return ""

    def _has_work(self) -> bool:
        return False

    def _destroy(self) -> None:
        pass

    upload = bind = deserialize = _absent


class _Unloaded(Program):
    def __init__(self, api: Api, handle: Any) -> None:
        self._api, self._handle = api, handle

    def serialize(self) -> bytes:
        return executables.serialize(self._api, self._handle)

    def statistics(self) -> dict[str, Any]:
        return executables.statistics(self._api, self._handle)

    def shardings(self) -> tuple[list[bytes], list[bytes]]:
        return executables.shardings(self._api, self._handle)

    launcher = _absent
