"""The CPU: OpenXLA's plugin, or jaxlib's built-in client where that cannot be had."""

import math
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import takewhile
from pathlib import Path

from pjrtctx._drivers import dlpack
from pjrtctx._drivers.device import Device, DeviceInfo
from pjrtctx._drivers.interface import Client, DeviceFacts, Driver
from pjrtctx._targets import system
from pjrtctx._targets.target import Hardware, Target
from pjrtctx._types.errors import PlatformUnavailable
from pjrtctx._types.options import CompileOptions, CreateOptions, PluginOption, XlaOverride

JAXLIB = "jaxlib"
FEWEST_RUNS, MOST_RUNS = 4, 16  # that can go side by side; between these, one for each core
# The instructions that a compiler may use.
_X86 = re.compile(r"abm|adx|amx|apx|avx|bmi|cx16|f16c|fma|gfni|movbe|pni|popcnt|s?sse|tbm|xop")


class Cpu(Target):
    has_hardware_check = True
    wheel_files = ("xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so",)
    ffi_platform = "Host"
    passes = ("hoist", "constants", "convolutions", "kernels", "matrices")

    def find_hardware(self) -> Hardware:
        cores = usable_cores(self.root)
        return Hardware(f"{cores} usable core{'s' * (cores > 1)}")

    def find_plugins(self) -> list[str]:
        return super().find_plugins() or [JAXLIB]

    def needs_probe(self) -> bool:
        # XLA ends the process on a flag that it does not know.
        return bool(os.environ.get("XLA_FLAGS", "").strip())

    def load(self, plugin: str, options: CreateOptions) -> Driver:
        if plugin != JAXLIB and options.job is None:  # the plugin has no collectives over a network
            try:
                return super().load(plugin, options)
            except PlatformUnavailable as error:
                message = f"using jaxlib's CPU client, because the CPU plugin failed: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        from pjrtctx._drivers.jaxlib import driver  # which imports jax

        return driver.load()

    def open(self, driver: Driver, options: CreateOptions) -> tuple[Client, list[DeviceInfo]]:
        client, devices = super().open(driver, options)
        if options.job is None:
            count = min(max(usable_cores(self.root), FEWEST_RUNS), MOST_RUNS) - 1
            client.allow_overlap(partial(self.create_client, driver, options), count)
        return client, devices

    def variables(self, options: CreateOptions) -> dict[str, str]:
        return {**super().variables(options), "PJRT_NPROC": self.thread_count(options)}

    def thread_count(self, options: CreateOptions) -> str:
        return os.environ.get("PJRT_NPROC", str(options.threads or usable_cores(self.root)))

    def client_options(self, options: CreateOptions) -> dict[str, PluginOption]:
        return {"cpu_device_count": options.cpu_device_count}

    def compile_overrides(self, options: CompileOptions) -> dict[str, XlaOverride]:
        return {"xla_cpu_enable_fast_min_max": False}  # XLA's default loses NaNs

    def device_identity(self, device: Device) -> str:
        """XLA only logs it when code was compiled for features that this processor lacks."""
        return super().device_identity(device) + _processor(self.root)

    def free_memory(self, device: Device) -> int | None:
        memory = system.read(self.root / "proc/meminfo")
        if not (spare := re.findall(r"(?:MemAvailable|SwapFree):\s*(\d+) kB", memory)):
            return None
        limits = _limits(self.root, "memory", ("memory.max",), ("memory.limit_in_bytes",))
        return min([1024 * sum(map(int, spare)), *(limit for (limit,) in limits)])

    def kernel_modules(self) -> list[str]:
        return [f"jaxlib.cpu.{name}" for name in ("_lapack", "_math", "_sparse")]

    def dlpack_device(self, facts: DeviceFacts) -> tuple[int, int]:
        return dlpack.HOST


def usable_cores(root: Path) -> int:
    """XLA counts the cores that it may run on, but not a container's share of their time."""
    affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    quotas = _limits(root, "cpu", ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
    shares = (math.ceil(quota / period) for quota, period in quotas)
    return min([len(affinity) or os.cpu_count() or 1, *shares])


def _limits(
    root: Path, controller: str, files_v2: tuple[str, ...], files_v1: tuple[str, ...]
) -> Iterator[list[int]]:
    """Those of this process's control group, and of each above it."""
    for line in system.read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / (controller if controllers else "") / level
            files = files_v1 if controllers else files_v2
            words = " ".join(system.read(folder / file) for file in files).split()
            if words and all(map(str.isdecimal, words)):  # "max" and -1 mean none
                yield list(map(int, words))


@cache
def _processor(root: Path) -> str:
    from numpy._core._multiarray_umath import __cpu_features__  # on every system

    described: list[str] = []
    with suppress(OSError), (root / "proc/cpuinfo").open(errors="replace") as lines:
        for name, _, words in (line.partition(":") for line in takewhile(str.strip, lines)):
            if name.strip() in ("flags", "Features"):  # x86's flags also describe the hypervisor
                described = sorted(x for x in words.split() if name[0] == "F" or _X86.match(x))
    return repr([sorted(name for name, has in __cpu_features__.items() if has), described])
