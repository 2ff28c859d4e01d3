"""The names with which programs tune ONNX Runtime, or ask about its build."""

from enum import IntEnum
from typing import Any

VERSION = "1.23.0"  # of ONNX Runtime, which libraries check before they use a part of it


class OrtAllocatorType(IntEnum):
    """ONNX Runtime's kinds of allocator, which have no effect."""

    INVALID, ORT_DEVICE_ALLOCATOR, ORT_ARENA_ALLOCATOR = -1, 0, 1


class OrtMemType(IntEnum):
    """ONNX Runtime's kinds of memory, which have no effect."""

    CPU_INPUT, CPU_OUTPUT, CPU, DEFAULT = -2, -1, -1, 0


class OrtArenaCfg:
    """Takes the settings of an arena, which have no effect."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


class OrtMemoryInfo:
    """Describes memory for `create_and_register_allocator`."""

    def __init__(self, name: str, allocator_type: Any, device_id: int, mem_type: Any) -> None:
        self.name, self.allocator_type = name, allocator_type
        self.device_id, self.mem_type = device_id, mem_type


class OrtDevice:
    """Names a device, as `OrtDevice.make("cuda", 0)` does."""

    def __init__(self, name: str, number: int) -> None:
        self._name, self._number = name, number

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> "OrtDevice":
        """Returns the device that has this name, such as "cpu", and this number."""
        return OrtDevice(ort_device_name, device_id)

    def device_id(self) -> int:
        """Returns its number."""
        return self._number

    def device_type(self) -> int:
        """Returns 0 for the CPU, and 1 for an accelerator."""
        return int(self._name != "cpu")


def get_version_string() -> str:
    """Returns the version of ONNX Runtime whose interface this is."""
    return VERSION


def get_build_info() -> str:
    """Returns a line that names pjrtctx."""
    return f"pjrtctx, with the interface of ONNX Runtime {VERSION}"


def create_and_register_allocator(mem_info: Any, arena_cfg: Any = None) -> None:
    """Has no effect, since sessions already share their memory."""


def set_global_thread_pool_sizes(*args: Any, **kwargs: Any) -> None:
    """Has no effect. `SessionOptions.intra_op_num_threads` sets a session's threads."""


def set_default_logger_severity(severity: int) -> None:
    """Has no effect. pjrtctx writes to Python's logger named "pjrtctx"."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Has no effect. pjrtctx writes to Python's logger named "pjrtctx"."""


def disable_telemetry_events() -> None:
    """Has no effect, since pjrtctx sends no telemetry."""


def enable_telemetry_events() -> None:
    """Has no effect, since pjrtctx sends no telemetry."""


def preload_dlls(*args: Any, **kwargs: Any) -> None:
    """Has no effect, since a plugin finds its own libraries."""
