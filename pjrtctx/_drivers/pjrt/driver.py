"""Loading a plugin."""

import ctypes
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import MappingProxyType
from typing import Any

from pjrtctx._drivers.handlers import forwarding_handler
from pjrtctx._drivers.interface import Client, Driver, Plugin
from pjrtctx._drivers.pjrt.api import Api, ffi, read_values, write_values
from pjrtctx._drivers.pjrt.client import PjrtClient
from pjrtctx._types.errors import PlatformUnavailable
from pjrtctx._types.options import PluginOption

EXTENSIONS = (
    *("gpu_custom_call", "profiler", "custom_partitioner", "stream", "layouts", "ffi"),
    *("memory_descriptions", "triton", "raw_buffer", "phase_compile", "example", "unknown"),
    *("cross_host_transfers", "executable_metadata", "callback", "host_allocator"),
    *("tpu_topology", "tpu_executable", "megascale", "shardings", "abi_version", "collectives"),
    *("multi_slice", "host_memory_allocator"),
)

_lock = threading.Lock()
# By the loader's handle, which is the same for every path to one file. A failure is kept too:
# a plugin must not be initialised twice.
_loaded: dict[int, "PjrtDriver | PlatformUnavailable"] = {}


def load(path: Path) -> Driver:
    with _lock:
        try:
            # ctypes binds every symbol now, and never unloads a library.
            library = ctypes.CDLL(os.fspath(path), ctypes.RTLD_LOCAL)
        except OSError as error:
            raise PlatformUnavailable(f"cannot load {path}: {error}") from error
        if library._handle not in _loaded:
            try:
                _loaded[library._handle] = PjrtDriver(path, library)
            except PlatformUnavailable as error:
                _loaded[library._handle] = error.with_traceback(None)
        outcome = _loaded[library._handle]
    if isinstance(outcome, PlatformUnavailable):
        raise PlatformUnavailable(str(outcome), outcome.code)
    return outcome


class PjrtDriver(Driver):
    def __init__(self, path: Path, library: ctypes.CDLL) -> None:
        if not hasattr(library, "GetPjrtApi"):
            raise PlatformUnavailable(f"{path} is not a PJRT plugin: it has no GetPjrtApi")
        library.GetPjrtApi.restype = ctypes.c_void_p
        self._api = api = Api(ffi.cast("Api *", library.GetPjrtApi() or 0))
        api.call("Plugin_Initialize", PlatformUnavailable)
        listed = api.call("Plugin_Attributes", PlatformUnavailable)
        self._extensions = dict(_extensions(api.table.extension_start))
        self.plugin = Plugin(
            path=os.fspath(path),
            api_version=api.version,
            attributes=MappingProxyType(read_values(listed.attributes, listed.num_attributes)),
            extensions=tuple(sorted(self._extensions)),
        )

    def create_client(self, options: Mapping[str, PluginOption], job: Any) -> Client:
        values, _memory = write_values(options)
        callbacks = {}
        if job is not None:
            from pjrtctx._drivers.pjrt import key_values

            callbacks = key_values.callbacks(job.client)
        given = {"create_options": values, "num_options": len(options), **callbacks}
        created = self._api.call("Client_Create", PlatformUnavailable, **given)
        return PjrtClient(self._api, created.client, callbacks, self._extensions.get("stream", 0))

    def topology(self, name: str, options: Mapping[str, PluginOption]) -> Client:
        from pjrtctx._drivers.pjrt.topology import Topology

        return Topology(self._api, name, options)

    def profiling(self) -> AbstractContextManager[list[bytes]]:
        from pjrtctx._drivers.pjrt.profiler import profiling

        return profiling(self._extensions.get("profiler", 0))

    def register_kernel(self, name: str, handler: int, platform: str) -> None:
        # The CPU's plugin is older than jaxlib, and needs a handler that reports an older version.
        # A GPU's plugin is shared with JAX, which fails if a name already has another address.
        is_older = platform == "Host"
        self.register_ffi(name, forwarding_handler(handler) if is_older else handler, platform)

    def register_ffi(self, name: str, handler: int, platform: str) -> None:
        extension = ffi.cast("FFI_Extension *", self._extensions.get("ffi", 0))
        covered = extension and extension.base.struct_size >= ffi.sizeof("FFI_Extension")
        if not covered or not extension.register_handler:
            raise PlatformUnavailable("the plugin has no FFI extension that takes handlers")
        target, where = ffi.from_buffer(name.encode()), ffi.from_buffer(platform.encode())
        args = self._api.new(
            "FFI_Register_Handler_Args",
            target_name=target,
            target_name_size=len(target),
            handler=ffi.cast("void *", handler),
            platform_name=where,
            platform_name_size=len(where),
        )
        # Version 2 of the extension has a longer struct, so it refuses this one cleanly.
        if error := extension.register_handler(args):
            raise PlatformUnavailable(*self._api.take_status(error))


def _extensions(link: Any) -> Iterator[tuple[str, Any]]:
    while link:
        yield EXTENSIONS[link.type] if 0 <= link.type < len(EXTENSIONS) else f"#{link.type}", link
        link = link.next
