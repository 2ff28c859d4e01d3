"""Runs an ONNX or StableHLO model on the best device of the machine, and says why."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pjrtctx._context.context import Context
from pjrtctx._context.report import TargetReport
from pjrtctx._drivers.buffer import Buffer
from pjrtctx._drivers.device import Device, DeviceInfo
from pjrtctx._drivers.interface import Plugin
from pjrtctx._model.platform import Platform
from pjrtctx._runtime.callbacks import print_callback
from pjrtctx._types.errors import (
    ArgumentError,
    CompileError,
    Error,
    ExchangeError,
    ExecutionError,
    LoadError,
    PlatformUnavailable,
)
from pjrtctx._types.job import Job
from pjrtctx._types.options import CompileOptions, CreateOptions
from pjrtctx._types.spec import TensorSpec

if TYPE_CHECKING:
    from pjrtctx._model.model import Model
    from pjrtctx._runtime.executable import Executable
    from pjrtctx._tools.ahead import compile_for
    from pjrtctx._tools.caches import cache_info, clear_cache
    from pjrtctx._tools.comparison import compare
    from pjrtctx._tools.doctor import diagnose
    from pjrtctx._tools.inspection import inspect
    from pjrtctx._tools.measurement import benchmark
    from pjrtctx._tools.values import read_arrays, run_flat, sample_inputs, write_arrays

# Imported on first use, which keeps `import pjrtctx` quick.
_LAZY = {
    "Model": "_model.model",
    "Executable": "_runtime.executable",
    "compile_for": "_tools.ahead",
    "compare": "_tools.comparison",
    "diagnose": "_tools.doctor",
    "inspect": "_tools.inspection",
    "benchmark": "_tools.measurement",
    **dict.fromkeys(("cache_info", "clear_cache"), "_tools.caches"),
    **dict.fromkeys(("read_arrays", "run_flat", "sample_inputs", "write_arrays"), "_tools.values"),
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'pjrtctx' has no attribute {name!r}")
    return getattr(import_module(f"pjrtctx.{_LAZY[name]}"), name)


__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "Buffer",
    "CompileError",
    "CompileOptions",
    "Context",
    "CreateOptions",
    "Device",
    "DeviceInfo",
    "Error",
    "ExchangeError",
    "Executable",
    "ExecutionError",
    "Job",
    "LoadError",
    "Model",
    "Platform",
    "PlatformUnavailable",
    "Plugin",
    "TargetReport",
    "TensorSpec",
    "benchmark",
    "cache_info",
    "clear_cache",
    "compare",
    "compile_for",
    "diagnose",
    "inspect",
    "print_callback",
    "read_arrays",
    "run_flat",
    "sample_inputs",
    "write_arrays",
]
