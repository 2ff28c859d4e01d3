"""Devices, as users see them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Protocol

from pjrtctx._types.dtypes import DType


@dataclass(frozen=True, eq=False, kw_only=True)
class DeviceInfo:
    """What is known of a device, whether or not its platform is open.

    Attributes:
        target: The name of its target.
        id: Its number within the target.
        kind: The vendor's name for it.
        capability: Its architecture, such as "9.0" or "gfx942".
        memory: Its memory in bytes, if that is known.
        preferred_dtype: The narrowest float type that it handles well. Nothing is cast to it.
        traits: Further facts that the vendor gives, by name.
        process: The index of the process that has it, in a job of several.
        is_local: Whether that process is this one.
        ineligible: Why its platform leaves it out, or None.
    """

    target: str
    id: int
    kind: str
    capability: str | None = None
    memory: int | None = None
    preferred_dtype: DType
    traits: Mapping[str, str | bool] = field(default_factory=dict)
    process: int = 0
    is_local: bool = True
    ineligible: str | None = None

    def __str__(self) -> str:
        return f"{self.target}:{self.id}"

    def _record(self) -> "DeviceInfo":
        """A copy that keeps no platform alive."""
        return DeviceInfo(**{each.name: getattr(self, each.name) for each in fields(DeviceInfo)})


class _Client(Protocol):
    def memory_stats(self, device_id: int) -> dict[str, int]: ...
    def copy_in(self, producer: Any, device: "Device") -> Any: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class Device(DeviceInfo):
    """A device of an open platform. It has the attributes of `DeviceInfo`."""

    _client: _Client = field(repr=False)
    _id: int = field(repr=False)  # the plugin's, which renumbers the visible devices
    _dlpack: tuple[int, int] | None = field(repr=False)

    def memory_stats(self) -> dict[str, int]:
        """Returns the allocator's figures, such as `bytes_in_use`, if the plugin keeps any."""
        return self._client.memory_stats(self._id) if self.is_local else {}


def first_local(devices: Iterable[Device]) -> Device:
    return next(device for device in devices if device.is_local)
