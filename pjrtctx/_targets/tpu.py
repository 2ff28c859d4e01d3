"""Google's TPUs."""

import os
from dataclasses import replace

from pjrtctx._drivers.device import DeviceInfo
from pjrtctx._drivers.interface import Client, DeviceFacts
from pjrtctx._targets import system
from pjrtctx._targets.target import BFLOAT16, GIB, Absent, Hardware, Target
from pjrtctx._types.errors import ArgumentError
from pjrtctx._types.options import CreateOptions

GOOGLE = "0x1ae0"
CHIPS = {f"0x{id:04x}" for id in (0x27, 0x56, 0x5E, 0x62, 0x63, 0x6F, 0x76, 0x7C, 0x83)}
GIBIBYTES = {"v2": 8, "v3": 16, "v4": 32, "v5e": 16, "v5p": 95, "v6e": 32, "tpu7x": 96}  # a device


class Tpu(Target):
    has_hardware_check = True
    absent = "no TPU on the PCI bus"
    hardware_remedy = "TPUs exist only in Google Cloud's TPU machines"
    install_remedy = "Install the tpu extra"
    wheel_files = ("libtpu/libtpu.so",)
    variable_prefixes = ("TPU_", "LIBTPU_", "ALLOW_MULTIPLE_LIBTPU_")
    device_files = ("dev/accel[0-9]*", "dev/vfio/[0-9]*")
    is_exclusive = True
    busy_words = "already in use|resource busy|libtpu_lockfile"

    def find_hardware(self) -> Hardware | None:
        chips = [
            chip
            for function in sorted(self.root.glob("sys/bus/pci/devices/*.0"))
            if system.read(function / "vendor") == GOOGLE
            and (chip := system.read(function / "device")) in CHIPS
        ]
        if not chips:
            return None
        files = [file for pattern in self.device_files for file in self.root.glob(pattern)]
        locked = files[0] if files and not any(map(system.can_open, files)) else None
        return Hardware(f"{len(chips)} of PCI device {chips[0]}", locked=locked)

    def find_plugins(self) -> list[str]:
        named = os.environ.get("TPU_LIBRARY_PATH")
        return [named] if named else super().find_plugins()

    def variables(self, options: CreateOptions) -> dict[str, str]:
        variables = super().variables(options)
        variables["LIBTPU_INIT_ARGS"] = "--install_signal_handlers=false"  # they are Python's
        if system.plugin_log_level() != "0":
            variables["TPU_LOG_DIR"] = "disabled"
        if self.find_hardware() is None:
            # Off a TPU machine there is no metadata server, and libtpu would hang asking for it.
            variables["TPU_SKIP_MDS_QUERY"] = "1"
        return variables

    def trial_variables(self) -> dict[str, str]:
        """Confines the child to one chip. In a pod, it would otherwise wait for the other hosts."""
        first = os.environ.get("TPU_VISIBLE_CHIPS", "").partition(",")[0] or "0"
        bounds = dict.fromkeys(("TPU_PROCESS_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS"), "1,1,1")
        return {**bounds, "TPU_VISIBLE_CHIPS": first}

    def absent_device(self, name: str) -> Absent:
        generation, _, shape = name.partition(":")
        if generation not in GIBIBYTES or not shape:
            raise ArgumentError(
                f"{name!r} is no TPU such as v5e:2x2; there are {', '.join(GIBIBYTES)}"
            )
        return Absent(name, {}, GIBIBYTES[generation] * GIB)

    def describe(self, facts: DeviceFacts, client: Client) -> DeviceInfo:
        return replace(super().describe(facts, client), preferred_dtype=BFLOAT16)

    def diagnose(self, plugin: str, failure: str) -> list[str]:
        if self.find_hardware() is None:
            return [self.hardware_remedy]
        return ["Only one process can use a TPU: end any other, or any use of it through JAX"]
