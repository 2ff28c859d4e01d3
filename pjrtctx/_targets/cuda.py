"""NVIDIA GPUs."""

import ctypes
import os
import re
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

from pjrtctx._drivers import dlpack
from pjrtctx._drivers.device import DeviceInfo
from pjrtctx._drivers.interface import Client, DeviceFacts, Driver
from pjrtctx._targets import system
from pjrtctx._targets.cuda_libraries import Libraries
from pjrtctx._targets.gpu import Gpu
from pjrtctx._targets.gpu_runtime import Runtime
from pjrtctx._targets.staging import StagingCopier
from pjrtctx._targets.target import BFLOAT16, FLOAT16, FLOAT32, Absent, Hardware
from pjrtctx._types.dtypes import DType
from pjrtctx._types.errors import PlatformUnavailable
from pjrtctx._types.options import CompileOptions, CreateOptions, XlaOverride

OLDEST_CAPABILITY = (5, 3)
OLDEST_FOR_CUDA_13 = (7, 5)
OLDEST_FOR_ATTENTION = (8, 0)
OLDEST_FOR_CHANNELS_LAST = (9, 0)  # from which XLA has every convolution in that order
OLDEST_DRIVER_FOR_CUDA_13 = 580
POLLING_MICROSECONDS = 5000  # as CUDA's own waits do; waking a thread can take 100
SCHEDULE = "TF_CUDA_PLATFORM_GPU_DEVICE_SCHEDULE"
RUNTIME = Runtime(
    library=partial(ctypes.CDLL, "libcuda.so.1"),
    allocate="cuMemHostAlloc",
    retain_context="cuDevicePrimaryCtxRetain",
    push_context="cuCtxPushCurrent_v2",
    pop_context="cuCtxPopCurrent_v2",
    to_host="cuMemcpyDtoHAsync_v2",
    to_device="cuMemcpyHtoDAsync_v2",
    within_device="cuMemcpyDtoDAsync_v2",
    synchronize="cuStreamSynchronize",
    synchronize_all="cuCtxSynchronize",
)


class Cuda(Gpu):
    absent = "no NVIDIA device file (/dev/nvidiactl)"
    hardware_remedy = "If there is an NVIDIA GPU, install its driver; give a container --gpus all"
    install_remedy = "Install the cuda13 extra, or cuda12 for drivers before 580 and older cards"
    wheel_files = tuple(f"jax_plugins/xla_cuda{major}/xla_cuda_plugin.so" for major in (13, 12))
    variable_prefixes = ("CUDA_", "NVIDIA_", "NCCL_", "TF_CUDA_", "TF_GPU_")
    dlpack_type = dlpack.CUDA
    ffi_platform = "CUDA"
    device_files = ("dev/nvidia[0-9]*",)
    visibility_variables = ("CUDA_VISIBLE_DEVICES",)
    busy_words = "DEVICE_UNAVAILABLE|CONTEXT_ALREADY_IN_USE|busy or unavailable|OUT_OF_MEMORY"
    copier = StagingCopier(RUNTIME)

    _libraries: Libraries  # of the loaded plugin

    def find_hardware(self) -> Hardware | None:
        dev = self.root / "dev"
        files = [*filter(Path.exists, [dev / "nvidiactl"]), *system.numbered(dev, "nvidia")]
        if not files and (dev / "dxg").exists() and not system.wsl_vendor_hint().startswith("rocm"):
            files = [dev / "dxg"]
        if not files:
            return None
        driver = self._driver_version()
        cards = sorted(self.root.glob("proc/driver/nvidia/gpus/*/information"))
        wsl_driver = [
            path.stat().st_mtime for path in self.root.glob("usr/lib/wsl/lib/libcuda.so.1")
        ]
        return Hardware(
            ", ".join(f"/dev/{file.name}" for file in files) + (driver and f", driver {driver}"),
            identity=repr([*map(system.read, cards), *wsl_driver]),
            locked=None if system.can_open(files[0]) else files[0],
        )

    def _driver_version(self) -> str:
        text = system.read(self.root / "proc/driver/nvidia/version")
        return next(iter(re.findall(r"\s(\d{3,}\.[\d.]+)", text)), "")

    def _driver_predates_cuda_13(self) -> bool:
        major = self._driver_version().partition(".")[0]
        return bool(major) and int(major) < OLDEST_DRIVER_FOR_CUDA_13

    def find_plugins(self) -> list[str]:
        plugins = super().find_plugins()
        return plugins[::-1] if self._driver_predates_cuda_13() else plugins

    def companions(self, plugin: str) -> list[Path]:
        libraries = Libraries(Path(plugin), self.root)
        return [*libraries.files, *([libraries.toolkit / "bin/ptxas"] if libraries.toolkit else [])]

    def load_driver(self, plugin: str) -> Driver:
        self._libraries = Libraries(Path(plugin), self.root)
        for shadow in self._libraries.loaded_shadows():
            warnings.warn(shadow, RuntimeWarning, stacklevel=1)
        self._libraries.load()
        return super().load_driver(plugin)

    def variables(self, options: CreateOptions) -> dict[str, str]:
        if os.environ.get(SCHEDULE, "auto") not in ("auto", "spin", "yield", "blocking_sync", ""):
            raise PlatformUnavailable(f"{SCHEDULE} must be auto, spin, yield or blocking_sync")
        waits = {SCHEDULE: "blocking_sync"} if options.blocking_waits else {}
        return {**super().variables(options), **waits}

    def passes_for(self, device: DeviceInfo) -> tuple[str, ...]:
        capability = _numbers(device.capability or "0")
        passes = (*self.passes, "grouping", "libraries")
        passes += ("cudnn",) * (capability >= OLDEST_FOR_ATTENTION)
        return passes + ("filters",) * (capability >= OLDEST_FOR_CHANNELS_LAST)

    def create_client(self, driver: Driver, options: CreateOptions) -> Client:
        client = super().create_client(driver, options)
        client.read_with(RUNTIME.read)
        if not options.blocking_waits:
            client.brief_microseconds = POLLING_MICROSECONDS
        return client

    def compile_overrides(self, options: CompileOptions) -> dict[str, XlaOverride]:
        overrides = super().compile_overrides(options)
        if toolkit := self._libraries.toolkit:
            overrides["xla_gpu_cuda_data_dir"] = str(toolkit)
        return overrides

    def absent_device(self, name: str) -> Absent:
        from pjrtctx._targets import cuda_cards

        return cuda_cards.absent(name)

    def describe(self, facts: DeviceFacts, client: Client) -> DeviceInfo:
        device = super().describe(facts, client)
        if capability := re.match(r"\d+\.\d+", str(facts.attributes.get("compute_capability"))):
            dtype = preferred_dtype(_numbers(capability[0]), facts.kind)
            device = replace(device, capability=capability[0], preferred_dtype=dtype)
        return device

    def objection(self, device: DeviceInfo, options: CreateOptions) -> str | None:
        if device.capability is not None:
            capability, has = _numbers(device.capability), f"its capability is {device.capability}"
            if capability < OLDEST_CAPABILITY:
                return f"{has}, and XLA needs 5.3"
            if capability < OLDEST_FOR_CUDA_13 and self._libraries.major == 13:
                return f"{has}, and CUDA 13 needs 7.5: install the cuda12 extra"
            if options.min_capability and capability < options.min_capability:
                return f"{has}, and min_capability is {options.min_capability}"
        return super().objection(device, options)

    def diagnose(self, plugin: str, failure: str) -> list[str]:
        libraries = Libraries(Path(plugin), self.root)
        remedies = [*libraries.loaded_shadows(), *libraries.search_path_shadows()]
        if libraries.major == 13 and self._driver_predates_cuda_13():
            driver = self._driver_version()
            remedies.append(f"Driver {driver} is too old for CUDA 13: install the cuda12 extra")
        if libraries.toolkit is None:
            remedies.append(
                f"ptxas and libdevice were not found: install the cuda{libraries.major or 13} "
                "extra, or set CUDA_HOME"
            )
        return remedies or ["Check that nvidia-smi lists the card, and that it is not in use"]


def preferred_dtype(capability: tuple[int, ...], kind: str) -> DType:
    if capability >= (8, 0):
        return BFLOAT16
    # The GTX 16 series has Turing's capability without its tensor cores.
    return FLOAT32 if capability <= (6, 1) or "GTX 16" in kind else FLOAT16


def _numbers(capability: str) -> tuple[int, ...]:
    return tuple(map(int, capability.split(".")))
