"""AMD GPUs."""

import ctypes
import os
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pjrtctx._drivers import dlpack
from pjrtctx._drivers.device import DeviceInfo
from pjrtctx._drivers.interface import Client, DeviceFacts, Driver
from pjrtctx._targets import system
from pjrtctx._targets.gpu import Gpu
from pjrtctx._targets.gpu_runtime import Runtime
from pjrtctx._targets.rocm_cards import Card
from pjrtctx._targets.rocm_installation import Installation, find_installation
from pjrtctx._targets.staging import StagingCopier
from pjrtctx._targets.target import Hardware, best_first
from pjrtctx._types.errors import PlatformUnavailable
from pjrtctx._types.options import CreateOptions, PluginOption

BLOCKING_WAITS = 4  # for hipSetDeviceFlags
OLDEST_FOR_ROCM_EXTRA = (7, 14)


class Rocm(Gpu):
    absent = "no AMD GPU behind /dev/kfd"
    hardware_remedy = (
        "If there is an AMD GPU, load the amdgpu driver; "
        "give a container --device /dev/kfd --device /dev/dri"
    )
    wheel_files = tuple(f"jax_plugins/xla_rocm{major}/xla_rocm_plugin.so" for major in (10, 7))
    variable_prefixes = ("HIP_", "HIPBLASLT_", "HSA_", "ROCM_", "ROCR_", "GPU_", "CUDA_VISIBLE_")
    dlpack_type = dlpack.ROCM
    ffi_platform = "ROCM"
    device_files = ("dev/kfd",)
    visibility_variables = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
    busy_words = "ContextAlreadyInUse|OutOfMemory|OUT_OF_RESOURCES|resource busy"
    copier = StagingCopier(
        Runtime(
            library=lambda: _hip() or ctypes.CDLL("libamdhip64.so"),
            allocate="hipHostMalloc",
            retain_context="hipDevicePrimaryCtxRetain",
            push_context="hipCtxPushCurrent",
            pop_context="hipCtxPopCurrent",
            to_host="hipMemcpyDtoHAsync",
            to_device="hipMemcpyHtoDAsync",
            within_device="hipMemcpyDtoDAsync",
            synchronize="hipStreamSynchronize",
            synchronize_all="hipDeviceSynchronize",
        )
    )

    def __init__(self, name: str, root: Path) -> None:
        super().__init__(name, root)
        self.install_remedy = _extra_for(find_installation(root))

    def find_hardware(self) -> Hardware | None:
        kfd, dxg = self.root / "dev/kfd", self.root / "dev/dxg"
        if cards := self._cards():
            file, found = kfd, ", ".join(card.name for card in cards)
        elif self._under_wsl() and not system.wsl_vendor_hint().startswith("cu"):
            file, found = dxg, "/dev/dxg"
        else:
            return None
        installation = find_installation(self.root)
        return Hardware(
            f"{found}, {installation}" if installation else found,
            identity=system.read(self.root / "sys/module/amdgpu/version"),
            locked=None if system.can_open(file) else file,
        )

    def _cards(self) -> list[Card]:
        nodes = system.numbered(self.root / "sys/class/kfd/kfd/topology/nodes", "")
        cards = []
        for node in nodes if (self.root / "dev/kfd").exists() else ():
            numbers = {
                k: int(v) for k, v in re.findall(r"(\w+) (\d+)", system.read(node / "properties"))
            }
            if numbers.get("simd_count") and numbers.get("gfx_target_version"):
                cards.append(Card.from_version(numbers["gfx_target_version"]))
        return cards

    def _under_wsl(self) -> bool:
        return (self.root / "dev/dxg").exists()

    def find_plugins(self) -> list[str]:
        """The one for the installed ROCm first."""
        plugins = super().find_plugins()
        installation = find_installation(self.root) if len(plugins) > 1 else None
        folder = (
            f"xla_rocm{installation.version[0]}" if installation and installation.version else ""
        )
        return sorted(plugins, key=lambda path: Path(path).parent.name != folder)

    def load_driver(self, plugin: str) -> Driver:
        if self._under_wsl():
            self._prepare_wsl()
        # The plugin looks only in the usual places, and the loader names what it lacks.
        installation, loaded = find_installation(self.root), set()
        while True:
            try:
                return super().load_driver(plugin)
            except PlatformUnavailable as error:
                file = installation and installation.library(_missing_library(str(error)))
                if not file or file in loaded:
                    raise
            _load(file, ctypes.RTLD_LOCAL)
            loaded.add(file)

    def _prepare_wsl(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise PlatformUnavailable("under WSL, ROCm must be opened on the main thread")
        for file in self._wsl_libraries():
            _load(file, ctypes.RTLD_GLOBAL)

    def _wsl_libraries(self) -> Iterator[Path]:
        """Only the system's HSA runtime can talk to Windows, and conda's libstdc++ is too old."""
        if os.environ.get("CONDA_PREFIX"):
            yield from self.root.glob("usr/lib/*-linux-gnu/libstdc++.so.6")
        yield from self.root.glob("opt/rocm/lib/libhsa-runtime64.so")

    def client_options(self, options: CreateOptions) -> dict[str, PluginOption]:
        return {"platform_name": "ROCM", **super().client_options(options)}

    def open(self, driver: Driver, options: CreateOptions) -> tuple[Client, list[DeviceInfo]]:
        client, found = super().open(driver, options)  # HIP must not start before the plugin
        if options.blocking_waits and (hip := _hip()):
            for device in reversed(best_first(found)):
                hip.hipSetDevice(device.id)
                hip.hipSetDeviceFlags(BLOCKING_WAITS)
        return client, found

    def describe(self, facts: DeviceFacts, client: Client) -> DeviceInfo:
        device = super().describe(facts, client)
        if card := Card.from_name(str(facts.attributes.get("compute_capability"))):
            installation = find_installation(self.root)
            hipblaslt = card.has_hipblaslt(installation.folders if installation else ())
            device = replace(
                device,
                capability=card.name,
                preferred_dtype=card.preferred_dtype,
                traits={"family": card.family, "apu": card.is_apu, "hipblaslt": hipblaslt},
            )
        return device

    def diagnose(self, plugin: str, failure: str) -> list[str]:
        remedies = []
        if missing := _missing_library(failure):
            installation = find_installation(self.root)
            cause = f"{installation} lacks {missing}" if installation else "ROCm was not found"
            remedies += [f"{cause}. If ROCm is elsewhere, set ROCM_PATH", self.install_remedy]
        if "HSA_OVERRIDE_GFX_VERSION" not in os.environ:
            remedies += (
                f"{card.name} often works with HSA_OVERRIDE_GFX_VERSION={card.override}"
                for card in self._cards()
                if card.override
            )
        return remedies or ["Check that rocminfo lists the card, and that it is not in use"]


def _extra_for(installation: Installation | None) -> str:
    version = installation.version if installation else ()
    if version >= (10,):
        return f"Install the rocm10 extra, which fits {installation}"
    if version >= OLDEST_FOR_ROCM_EXTRA:
        return f"Install the rocm extra, which fits {installation}"
    choices = "ROCm 7.14 or a later 7.x with the rocm extra, or ROCm 10 with the rocm10 extra"
    if version:
        return f"{installation} is older than the current plugins need. Install {choices}"
    return f"Install {choices}"


def _missing_library(failure: str) -> str:
    return next(iter(re.findall(r"\s(lib[\w.+-]+): cannot open shared object", failure)), "")


def _load(file: Path, mode: int) -> None:
    try:
        ctypes.CDLL(str(file), mode)
    except OSError as error:
        raise PlatformUnavailable(f"cannot load {file}: {error}") from error


def _hip() -> ctypes.CDLL | None:
    """The HIP runtime that the plugin brought into the process."""
    for file in re.findall(r" (/.*/libamdhip64\.so.*)", system.read(Path("/proc/self/maps"))):
        with suppress(OSError):
            return ctypes.CDLL(file)
    return None
