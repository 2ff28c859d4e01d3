"""What a user can choose when opening a platform and when compiling."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal

from pjrtctx._types.errors import ArgumentError
from pjrtctx._types.job import Job

PluginOption = str | bool | int | float | Sequence[int]
XlaOverride = str | bool | int | float

ALLOCATORS = ("default", "bfc", "platform", "cuda_async")
MATMUL_PRECISIONS = ("default", "high", "highest")
MAX_COUNT = 1024  # each CPU device and each worker is a thread


@dataclass(frozen=True, kw_only=True)
class CreateOptions:
    """How to open a platform. A target ignores the fields that do not apply to it.

    Attributes:
        cpu_device_count: The number of devices that the CPU presents, for sharded programs.
        threads: The CPU's worker threads. The default is the cores that this process may use.
        visible_devices: The GPUs to open, by the vendor's numbers. The default is all of them.
        memory_fraction: The most of a card's memory to use: 0.95, or 0.75 with `preallocate`.
        preallocate: Whether to take the GPU's memory at once, instead of as it is needed.
        allocator: The GPU plugin's allocator.
        blocking_waits: Whether a thread that waits for a GPU sleeps, instead of spinning.
        min_memory: Leaves out the devices that have fewer bytes than this.
        min_capability: Leaves out the NVIDIA cards below this compute capability.
        job: The job of several processes to join.
        raw: A plugin's own options, by target, such as `{"cuda": {"node_id": 0}}`.

    Raises:
        ArgumentError: A field has the wrong type, or is out of range.
    """

    cpu_device_count: int = 1
    threads: int | None = None
    visible_devices: Sequence[int] | None = None
    memory_fraction: float | None = None
    preallocate: bool = False
    allocator: Literal["default", "bfc", "platform", "cuda_async"] | None = None
    blocking_waits: bool = True
    min_memory: int | None = None
    min_capability: tuple[int, int] | None = None
    job: Job | None = None
    raw: Mapping[str, Mapping[str, PluginOption]] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        count = f"an integer from 1 to {MAX_COUNT}"
        _require(self, "cpu_device_count", count, lambda n: _is_int(n, 1, MAX_COUNT))
        _require(self, "preallocate", "a bool", _is_bool)
        _require(self, "blocking_waits", "a bool", _is_bool)
        _require(self, "raw", "a dict of target to a dict of plugin options", _is_raw)
        _allow(self, "job", "a Job", lambda job: isinstance(job, Job))
        _allow(self, "threads", count, lambda n: _is_int(n, 1, MAX_COUNT))
        _allow(self, "visible_devices", "a list of device numbers", _are_naturals)
        _allow(self, "memory_fraction", "above 0 and at most 1", _is_fraction)
        _allow(self, "allocator", f"one of {ALLOCATORS}", ALLOCATORS.__contains__)
        _allow(self, "min_memory", "a number of bytes", lambda n: _is_int(n, 0))
        _allow(self, "min_capability", "a pair such as (8, 0)", _is_capability)
        for name in ("visible_devices", "min_capability", "raw"):
            object.__setattr__(self, name, _frozen(getattr(self, name)))


@dataclass(frozen=True, kw_only=True)
class CompileOptions:
    """How to compile a program.

    Attributes:
        optimize: Whether to prepare weights at load, and to use pjrtctx's own CPU kernels.
        matmul_precision: The precision of the float32 products that ask for none. By default,
            recent GPUs and TPUs compute those at reduced precision.
        graphs: False turns CUDA graphs off.
        dump_to: A folder that receives the program after each pass.
        xla: XLA's flags for this compile alone, by name.

    Raises:
        ArgumentError: A field has the wrong type or value.
    """

    optimize: bool = True
    matmul_precision: Literal["default", "high", "highest"] | None = None
    graphs: bool | None = None
    dump_to: str | os.PathLike[str] | None = None
    xla: Mapping[str, XlaOverride] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        _allow(
            self, "matmul_precision", f"one of {MATMUL_PRECISIONS}", MATMUL_PRECISIONS.__contains__
        )
        _require(self, "optimize", "a bool", _is_bool)
        _allow(self, "dump_to", "a folder", lambda path: isinstance(path, str | os.PathLike))
        _allow(self, "graphs", "a bool", _is_bool)
        _require(self, "xla", "a dict of flag name to str, bool, int or float", _is_overrides)
        object.__setattr__(self, "xla", _frozen(self.xla))


def _require(options: object, name: str, expected: str, is_valid: Callable[[Any], bool]) -> None:
    value = getattr(options, name)
    if not is_valid(value):
        raise ArgumentError(f"{type(options).__name__}.{name} must be {expected}, not {value!r}")


def _allow(options: object, name: str, expected: str, is_valid: Callable[[Any], bool]) -> None:
    if getattr(options, name) is not None:
        _require(options, name, expected, is_valid)


def _frozen(value: Any) -> Any:
    if isinstance(value, Mapping):
        return MappingProxyType({key: _frozen(item) for key, item in value.items()})
    return tuple(value) if isinstance(value, list | range) else value


def _is_bool(value: object) -> bool:
    return isinstance(value, bool)


def _is_int(value: object, low: int = -(2**63), high: int = 2**63 - 1) -> bool:
    return type(value) is int and low <= value <= high


def _is_fraction(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value <= 1


def _are_naturals(value: object) -> bool:
    return (
        isinstance(value, tuple | list | range)
        and len(value) > 0
        and all(_is_int(n, 0, 2**31 - 1) for n in value)
    )


def _is_capability(value: Any) -> bool:
    return _are_naturals(value) and len(value) == 2


def _is_scalar(value: object) -> bool:
    return isinstance(value, str | bool | float) or _is_int(value)


def _is_plugin_option(value: object) -> bool:
    return _is_scalar(value) or (isinstance(value, tuple | list) and all(map(_is_int, value)))


def _is_dict_of(is_valid: Callable[[object], bool], value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(key, str) and is_valid(item) for key, item in value.items()
    )


def _is_overrides(value: object) -> bool:
    return _is_dict_of(_is_scalar, value)


def _is_raw(value: object) -> bool:
    return _is_dict_of(lambda options: _is_dict_of(_is_plugin_option, options), value)
