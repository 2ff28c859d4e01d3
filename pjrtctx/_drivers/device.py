"""Devices, as users see them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Protocol

from pjrtctx._dtypes import DType


@dataclass(frozen=True, eq=False, kw_only=True)
class DeviceInfo:
    """What is known of a device, whether or not its platform is open."""

    target: str
    id: int
    kind: str
    capability: str | None = None  # such as "9.0" or "gfx942"
    memory: int | None = None  # bytes
    preferred_dtype: DType
    traits: Mapping[str, str | bool] = field(default_factory=dict)
    process: int = 0  # the one that has it, in a job of several
    is_local: bool = True
    ineligible: str | None = None  # why it is left out of its platform

    def __str__(self) -> str:
        return f"{self.target}:{self.id}"

    def _record(self) -> "DeviceInfo":
        """A copy that keeps no platform alive."""
        return DeviceInfo(**{each.name: getattr(self, each.name) for each in fields(DeviceInfo)})


class _Statistics(Protocol):
    def memory_stats(self, device_id: int) -> dict[str, int]: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class Device(DeviceInfo):
    """A device of an open platform."""

    _client: _Statistics = field(repr=False)
    _id: int = field(repr=False)  # the plugin's, which renumbers the visible devices
    _dlpack: tuple[int, int] | None = field(repr=False)

    def memory_stats(self) -> dict[str, int]:
        """The allocator's figures, such as `bytes_in_use`. Empty if the plugin keeps none."""
        return self._client.memory_stats(self._id) if self.is_local else {}


def first_local(devices: Iterable[Device]) -> Device:
    return next(device for device in devices if device.is_local)
