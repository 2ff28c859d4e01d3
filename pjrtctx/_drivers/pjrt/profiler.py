"""A plugin's profiler extension."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pjrtctx._drivers.pjrt.api import ffi, text
from pjrtctx._drivers.protobuf import integer
from pjrtctx._types.errors import ExecutionError


@contextmanager
def profiling(extension: Any) -> Iterator[list[bytes]]:
    """The list gets a serialized XSpace at the end, if the plugin has a profiler."""
    extension, collected = ffi.cast("Profiler_Extension *", extension), list[bytes]()
    covered = extension and extension.base.struct_size >= ffi.sizeof("Profiler_Extension")
    api = extension.profiler_api if covered else None
    if not api or api.struct_size < ffi.sizeof("Profiler_Api"):
        yield collected
        return
    try:
        profiler = _start(api, device_level=1)
    except ExecutionError as error:  # tracing a GPU needs a library, and often a permission
        warnings.warn(f"only the host's events are traced: {error}", RuntimeWarning, stacklevel=1)
        profiler = _start(api, device_level=0)
    try:
        try:
            yield collected
        finally:
            _call(api, "stop", "Handle", profiler=profiler)
        data = _call(api, "collect_data", "CollectData", profiler=profiler)
        if data.buffer:
            collected.append(bytes(ffi.buffer(data.buffer, data.buffer_size_in_bytes)))
    finally:
        _call(api, "destroy", "Handle", profiler=profiler)


def _start(api: Any, device_level: int) -> Any:
    # A ProfileOptions message: host_tracer_level, device_tracer_level and version.
    options = ffi.from_buffer(integer(2, 2) + integer(3, device_level) + integer(5, 1))
    profiler = _call(api, "create", "Create", options=options, options_size=len(options)).profiler
    try:
        _call(api, "start", "Handle", profiler=profiler)
    except ExecutionError:
        _call(api, "destroy", "Handle", profiler=profiler)
        raise
    return profiler


def _call(api: Any, function: str, struct: str, **fields: Any) -> Any:
    name = f"Profiler_{struct}_Args"
    args = ffi.new(f"{name} *", {"struct_size": ffi.sizeof(name), **fields})
    if error := getattr(api, function)(args):
        about = ffi.new("Error_Message_Args *", [ffi.sizeof("Error_Message_Args"), ffi.NULL, error])
        api.error_message(about)
        words = text(about.message, about.message_size)
        api.error_destroy(about)
        raise ExecutionError(f"the plugin's profiler failed to {function}: {words}")
    return args
