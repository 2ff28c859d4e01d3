"""One open client, and what its target says about using it."""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pjrtctx._drivers.buffer import Buffer
from pjrtctx._drivers.device import Device, DeviceInfo
from pjrtctx._drivers.interface import Client, Driver
from pjrtctx._process import records
from pjrtctx._runtime import arguments, builds
from pjrtctx._runtime.cache import Cache
from pjrtctx._runtime.lanes import Lane
from pjrtctx._runtime.registry import registry
from pjrtctx._targets import system
from pjrtctx._targets.target import Target, best_first
from pjrtctx._types.errors import ArgumentError, CompileError
from pjrtctx._types.options import CompileOptions, CreateOptions, XlaOverride

DISABLED = "xla_disable_hlo_passes"

_flags_read_by: dict[Driver, str] = {}


def _flags() -> str:
    flags = os.environ.get("XLA_FLAGS", "")
    from_file = system.read(Path(flags)) if flags and not flags.lstrip().startswith("-") else ""
    return repr([flags, from_file, *map(os.environ.get, ("LIBTPU_INIT_ARGS", "NEURON_CC_FLAGS"))])


class Backend:
    def __init__(
        self,
        target: Target,
        driver: Driver,
        client: Client,
        found: list[DeviceInfo],
        cache: Cache,
        options: CreateOptions,
    ) -> None:
        self.threads = target.thread_count(options)
        self.target, self.driver, self.plugin = target, driver, driver.plugin
        self.client, self.cache = client, cache
        self.resizers: dict[Hashable, Any] = {}  # the executables that change a Buffer's padding
        self.resizing_seconds = defaultdict[Hashable, float](float)  # spent for lack of each one
        self.lanes = [Lane() for _ in range(client.twin_count)]
        self.devices = tuple(best_first(found))
        eligible = (device for device in found if isinstance(device, Device))
        self.all_devices = tuple(sorted(eligible, key=lambda device: (device.process, device._id)))
        self.found = tuple(device._record() for device in found)  # the ineligible ones too
        # XLA reads its flags once, so a plugin that was opened earlier may have read others.
        self.flags = _flags_read_by.setdefault(driver, _flags())
        self.registry = registry(driver, target.ffi_platform)
        self.registry.start(target)

    @cached_property
    def plugin_build(self) -> str:
        build = builds.of_plugin(Path(self.plugin.path)) if self.plugin.api_version else "built in"
        return records.encode(replace(self.plugin, path=build))

    @cached_property
    def plugin_identity(self) -> str:
        """Changes with the plugin's build, and with the libraries and driver under it."""
        libraries = map(builds.of_library, self.target.companions(self.plugin.path))
        return records.encode([self.plugin_build, *libraries, self.client.version()])

    @property
    def stablehlo_version(self) -> str | None:
        version = self.plugin.attributes.get("stablehlo_current_version")
        return ".".join(map(str, version)) if isinstance(version, tuple) else None

    def can_compile_elsewhere(self) -> bool:
        """Returns whether a new process would open the same device, and compile in the same way."""
        return (
            self.target.name == "cpu"
            and self.flags == _flags()
            and (self.threads or "").isdecimal()
        )

    def device(self, choice: Device | int | None) -> Device:
        """The device that a `device=` argument names."""
        self.client.check_open()
        for device in self.devices:
            if choice is None or choice is device or (type(choice) is int and choice == device.id):
                return device
        listed = ", ".join(map(str, self.devices))
        raise ArgumentError(f"{choice} is not one of this platform's own devices: {listed}")

    def choose(self, choices: Any) -> tuple[Device, ...]:
        """The devices that a `devices=` argument names, in the program's order."""
        if isinstance(choices, str) or not isinstance(choices, Iterable):
            raise ArgumentError(f"devices must be a list of devices, not {choices!r}")
        remote = [device for device in self.all_devices if not device.is_local]
        chosen = tuple(
            each if any(each is d for d in remote) else self.device(each) for each in choices
        )
        if len(set(chosen)) < len(chosen) or not any(device.is_local for device in chosen):
            raise ArgumentError("devices must all differ, and one must be this process's own")
        return chosen

    def devices_for(self, count: int, chosen: tuple[Device, ...] = ()) -> tuple[Device, ...]:
        """Returns the devices for a program that needs `count`: the chosen ones, or the first."""
        available = self.devices if count == 1 else self.all_devices
        if chosen and len(chosen) != count:
            raise ArgumentError(f"the program needs {count} devices, and {len(chosen)} are chosen")
        if count > len(available):
            raise CompileError(
                f"the program needs {count} devices, and {self.target.name} has "
                f"{len(available)}. A CPU can present them: open it with "
                f"ctx.platform('cpu', CreateOptions(cpu_device_count={count}))"
            )
        chosen = chosen or available[:count]
        if not any(device.is_local for device in chosen):
            raise ArgumentError(f"the first {count} devices are other processes'; pass devices=")
        return chosen

    def xla_overrides(
        self, options: CompileOptions, of_program: Mapping[str, XlaOverride] = {}
    ) -> dict[str, XlaOverride]:
        """Returns XLA's options for a compile. The user's options and flags win over our own.

        A pass is disabled if anyone has asked for that.
        """
        ours = {**of_program, **self.target.compile_overrides(options)}
        kept = {name: value for name, value in ours.items() if f"--{name}" not in self.flags}
        overrides = {**kept, **options.xla}
        if faulty := ours.get(DISABLED):
            flagged = re.findall(rf"--{DISABLED}=[\\\"']*([\w,.-]*)", self.flags)[-1:]
            asked = [options.xla[DISABLED]] if DISABLED in options.xla else flagged
            overrides[DISABLED] = ",".join(map(str, filter(None, [*asked, faulty])))
        return overrides

    def put(self, value: Any, device: Device, what: str) -> Buffer:
        taken = arguments.taken_on_device(value, device)
        if taken is not value and isinstance(taken, Buffer):
            return taken
        return self.client.upload(arguments.host_array(taken, what), device)
