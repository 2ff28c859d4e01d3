"""The FFI handlers of one plugin. It reports success for any, so only a compile can tell."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from pjrtctx._compiler.sites import HOST_HANDLER
from pjrtctx._drivers.handlers import address_of, forwarding_handler
from pjrtctx._drivers.interface import Driver
from pjrtctx._kernels.native import HANDLERS
from pjrtctx._process import forking
from pjrtctx._runtime.callbacks import host_handler
from pjrtctx._targets import jaxlib_kernels
from pjrtctx._targets.target import Target
from pjrtctx._types.errors import ArgumentError, CompileError, PlatformUnavailable

HasHandler = Callable[[str], bool]  # whether a call of this name compiles


class Registry:
    def __init__(self, driver: Driver, platform: str | None) -> None:
        self._driver, self._platform = driver, platform
        self._lock = forking.Lock()
        self._accepted: dict[str, int | None] = {}  # the address, unless it is the plugin's own
        self._kept: list[object] = []  # what owns the handlers' code
        self._refusal: str | None = None

    def start(self, target: Target) -> None:
        with self._lock:
            if self._platform is None:
                self._refusal = f"pjrtctx has no way to call the host from {target.name}"
            elif HOST_HANDLER not in self._accepted and self._refusal is None:
                address = host_handler(target.copier)
                try:
                    self._driver.register_ffi(HOST_HANDLER, address, self._platform)
                    self._accepted[HOST_HANDLER] = address
                except PlatformUnavailable as error:
                    self._refusal = str(error)

    @property
    def works(self) -> bool:
        return self._refusal is None

    def require_support(self, action: str) -> str:
        if self._refusal is not None or self._platform is None:
            raise CompileError(
                f"cannot {action}: {self._refusal}. Use the cpu, cuda or rocm platform"
            )
        return self._platform

    def register(self, name: str, handler: Any, has_handler: HasHandler) -> None:
        if not isinstance(name, str) or not name.isprintable() or not name or name[0] == "$":
            raise ArgumentError(f"{name!r} cannot be the name of an FFI handler")
        address, platform = address_of(handler), self.require_support(f"register {name!r}")
        with self._lock:
            if self._accepted.get(name) == address:
                return
            if self._has(name, has_handler):
                raise ArgumentError(f"{name!r} has another handler, which XLA keeps for good")
            self._kept.append(handler)
            self._driver.register_ffi(name, address, platform)
            if not has_handler(name):
                raise CompileError(
                    f"the plugin dropped the handler {name!r}. It does so when a handler was built "
                    "with FFI headers that are newer or older than it knows. On a CPU, "
                    "plugins={'cpu': 'jaxlib'} matches the headers of the installed jaxlib"
                )
            self._accepted[name] = address

    def unresolved(
        self, calls: Mapping[str, bool], target: Target, has_handler: HasHandler
    ) -> list[str]:
        """The custom calls that have no handler. `calls` says which follow XLA FFI."""
        if self._refusal is not None:
            return []  # such a plugin has calls of its own, and only it knows them
        with self._lock:
            for name in calls.keys() - self._accepted.keys():
                self._supply_kernel(name, target, has_handler)
            return [n for n, typed in calls.items() if not typed or not self._has(n, has_handler)]

    def _supply_kernel(self, name: str, target: Target, has_handler: HasHandler) -> None:
        if name in HANDLERS:
            # Every plugin takes the FFI version that a forwarding handler reports, and checking
            # would add a compile to each warm start.
            address = forwarding_handler(HANDLERS[name])
            self._driver.register_ffi(name, address, self.require_support(f"supply {name}"))
            self._accepted[name] = address
        elif kernel := jaxlib_kernels.find(name, target.kernel_modules()):
            address = address_of(kernel)
            self._driver.register_kernel(name, address, self.require_support(f"supply {name}"))
            if has_handler(name):
                self._accepted[name] = address

    def _has(self, name: str, has_handler: HasHandler) -> bool:
        if name not in self._accepted and has_handler(name):
            self._accepted[name] = None
        return name in self._accepted


@cache
def registry(driver: Driver, platform: str | None) -> Registry:
    """Handlers belong to the plugin, which every context shares."""
    return Registry(driver, platform)
