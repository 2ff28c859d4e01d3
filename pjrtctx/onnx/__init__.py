"""ONNX Runtime's interface, over pjrtctx.

`import pjrtctx.onnx as ort` gives `ort.InferenceSession` and what goes with it, and after `install`
so does `import onnxruntime`. The module is also an `onnx.backend`, with `prepare`, `run_model`,
`run_node` and `supports_device`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pjrtctx.onnx._install import install
from pjrtctx.onnx._metadata import ModelMetadata, NodeArg
from pjrtctx.onnx._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    set_seed,
)
from pjrtctx.onnx._providers import get_all_providers, get_available_providers, get_device
from pjrtctx.onnx._session import InferenceSession
from pjrtctx.onnx._tuning import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtDevice,
    OrtMemoryInfo,
    OrtMemType,
    create_and_register_allocator,
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
)
from pjrtctx.onnx._values import IOBinding, OrtValue

if TYPE_CHECKING:
    from pjrtctx.onnx._backend import (
        Backend,
        is_compatible,
        prepare,
        run_model,
        run_node,
        supports_device,
    )

__version__ = get_version_string()

__all__ = [
    "Backend",
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "create_and_register_allocator",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "is_compatible",
    "preload_dlls",
    "prepare",
    "run_model",
    "run_node",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
    "supports_device",
]


def __getattr__(name: str) -> Any:
    """The backend imports onnx, which a session does not need."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}._backend"), name)
