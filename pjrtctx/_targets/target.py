"""What a vendor's module provides. As it stands, this class serves a vendor we know nothing of."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from pjrtctx._drivers.device import Device, DeviceInfo
from pjrtctx._drivers.handlers import Copier
from pjrtctx._drivers.interface import Client, DeviceFacts, Driver
from pjrtctx._drivers.pjrt import driver as pjrt
from pjrtctx._process.environment import LOG_LEVEL, default_variables
from pjrtctx._targets import system
from pjrtctx._types.dtypes import DType
from pjrtctx._types.errors import PlatformUnavailable
from pjrtctx._types.options import CompileOptions, CreateOptions, PluginOption, XlaOverride

FLOAT32, FLOAT16, BFLOAT16 = map(np.dtype, (np.float32, np.float16, ml_dtypes.bfloat16))
GIB = 2**30
DRIVER_RESERVE = 0.4 * GIB  # a card sold as 4 GiB reports up to this much less


class Hardware(NamedTuple):
    """Evidence of a device. It changes when the devices or their driver do."""

    description: str
    identity: str = ""
    locked: Path | None = None  # a device file that this user cannot open


class Absent(NamedTuple):
    topology: str
    options: dict[str, PluginOption]
    memory: int | None  # of each device
    capability: str | None = None


class Target:
    name: str
    has_hardware_check = False
    tunes_convolutions = False  # by running them, so that they compile only on the device itself
    absent = ""  # why find_hardware found none
    hardware_remedy = ""
    install_remedy = "Reinstall the vendor's plugin, or name its library in PJRTCTX_PLUGINS"
    wheel_files: tuple[str, ...] = ()  # inside site-packages, best first
    variable_prefixes: tuple[str, ...] = ()  # of variables that change how the plugin behaves
    ffi_platform: str | None = None  # XLA's name for it, if it runs FFI handlers
    passes: tuple[str, ...] = ("hoist",)  # which cannot hurt; the others are for where they help
    copier = Copier()  # for callbacks
    device_files: tuple[str, ...] = ()  # patterns for the files that a client keeps open
    is_exclusive = False  # whether a device belongs to one process at a time
    busy_words: str | None = None  # a pattern for the plugin's error if another process has it

    def __init__(self, name: str, root: Path) -> None:
        """`root` is where /dev, /proc, /sys and /opt are."""
        self.name, self.root = name, root

    def find_hardware(self) -> Hardware | None:
        """Cheap and read-only; it loads no library."""
        return None

    def find_plugins(self) -> list[str]:
        """The installed libraries, best first."""
        return [str(path) for file in self.wheel_files for path in system.installed(file)[:1]]

    def companions(self, plugin: str) -> list[Path]:
        """Other files that decide whether the plugin works."""
        return []

    def needs_probe(self) -> bool:
        return True

    def is_held_here(self) -> bool:
        """Returns whether this process has a device open, through pjrtctx or anything else."""
        files = (file for pattern in self.device_files for file in self.root.glob(pattern))
        return not {str(file.resolve()) for file in files}.isdisjoint(system.open_files())

    def trial_variables(self) -> dict[str, str]:
        """Returns the variables with which a child process tries the plugin on its own."""
        return {}

    def for_this_process(self, options: CreateOptions) -> CreateOptions:
        """Returns the options with the devices that are this process's share of a job."""
        return options

    def load(self, plugin: str, options: CreateOptions) -> Driver:
        with default_variables(self.variables(options)):
            return self.load_driver(plugin)

    def open(self, driver: Driver, options: CreateOptions) -> tuple[Client, list[DeviceInfo]]:
        """A client, and every device found. The eligible ones are the client's `Device`s."""
        client = self.create_client(driver, options)
        devices: list[DeviceInfo] = []
        for facts in client.devices():
            info = replace(
                self.describe(facts, client), process=facts.process, is_local=facts.is_local
            )
            if objection := self.objection(info, options):
                devices.append(replace(info, ineligible=objection))
            else:
                dlpack = self.dlpack_device(facts)
                devices.append(Device(**vars(info), _client=client, _id=facts.id, _dlpack=dlpack))
        return client, devices

    def create_client(self, driver: Driver, options: CreateOptions) -> Client:
        member = None
        if options.job is not None:
            from pjrtctx._drivers import coordination  # which imports jaxlib

            member = coordination.join(options.job)
        with default_variables(self.variables(options)):
            raw = options.raw.get(self.name, {})
            client = driver.create_client({**self.client_options(options), **raw}, member)
        client.copier = self.copier
        return client

    def absent_device(self, name: str) -> Absent:
        """What compiling for a device of this name needs, on a machine without it."""
        raise PlatformUnavailable(f"pjrtctx cannot compile for {self.name} without the device")

    def load_driver(self, plugin: str) -> Driver:
        return pjrt.load(Path(plugin))

    def variables(self, options: CreateOptions) -> dict[str, str]:
        """Defaults for the variables that the plugin reads while it starts."""
        return {LOG_LEVEL: system.plugin_log_level()}

    def thread_count(self, options: CreateOptions) -> str | None:
        """The number of threads that the compiler divides each operation among, if it does."""
        return None

    def client_options(self, options: CreateOptions) -> dict[str, PluginOption]:
        return {}

    def passes_for(self, device: DeviceInfo) -> tuple[str, ...]:
        return self.passes

    def compile_overrides(self, options: CompileOptions) -> dict[str, XlaOverride]:
        return {}

    def describe(self, facts: DeviceFacts, client: Client) -> DeviceInfo:
        return DeviceInfo(
            target=self.name,
            id=facts.id,
            kind=facts.kind,
            memory=client.memory_stats(facts.id).get("bytes_limit") if facts.is_local else None,
            preferred_dtype=FLOAT32,
        )

    def objection(self, device: DeviceInfo, options: CreateOptions) -> str | None:
        """Why a device is not eligible."""
        needed = options.min_memory
        if needed and device.memory and device.memory + DRIVER_RESERVE < needed:
            return f"it has {device.memory / GIB:.1f} GiB, and min_memory is {needed / GIB:.1f} GiB"
        return None

    def dlpack_device(self, facts: DeviceFacts) -> tuple[int, int] | None:
        return None

    def device_identity(self, device: Device) -> str:
        """Changes when code that was compiled for the device might not run on it."""
        return repr((self.name, device._id, device.kind, device.capability))

    def free_memory(self, device: Device) -> int | None:
        stats = device.memory_stats()
        return stats["bytes_limit"] - stats["bytes_in_use"] if stats.get("bytes_limit") else None

    def kernel_modules(self) -> list[str]:
        """Python modules with the kernels that JAX's programs call on this target."""
        return []

    def remedies(self, plugin: str, failure: str) -> list[str]:
        """Returns what to try for a plugin that failed with these words."""
        if self.busy_words and re.search(self.busy_words, failure, re.IGNORECASE):
            files = " ".join(f"/{pattern}" for pattern in self.device_files)
            return [
                "The device is busy: another process holds it, or all of its memory. "
                f"`fuser -v {files}` lists the processes that use it"
            ]
        return self.diagnose(plugin, failure) or [self.install_remedy]

    def diagnose(self, plugin: str, failure: str) -> list[str]:
        """Returns the vendor's own remedies for a failure, if it has any."""
        return []


def best_first(devices: Iterable[DeviceInfo]) -> list[Device]:
    """The eligible ones of this process, by capability, then memory."""

    def merit(device: DeviceInfo) -> tuple[tuple[int, ...], int]:
        numbers = re.findall(r"[0-9a-f]+", (device.capability or "").removeprefix("gfx"))
        return tuple(int(number, 16) for number in numbers), device.memory or 0

    return sorted(
        (d for d in devices if isinstance(d, Device) and d.is_local), key=merit, reverse=True
    )


def shared_dtype(devices: Iterable[DeviceInfo]) -> DType:
    return min((d.preferred_dtype for d in devices), key=(FLOAT32, FLOAT16, BFLOAT16).index)
