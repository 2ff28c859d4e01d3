"""Makes sure that each of a program's custom calls has a handler."""

from collections.abc import Mapping
from typing import Any

from pjrtctx._compiler.spec import ProgramInfo
from pjrtctx._drivers import compile_options
from pjrtctx._process import helper
from pjrtctx._runtime.backend import Backend
from pjrtctx._runtime.cache import Cache
from pjrtctx._runtime.source import JOBS
from pjrtctx._types.errors import CompileError
from pjrtctx._types.options import CompileOptions

NO_HANDLER = ("NOT_FOUND", "UNIMPLEMENTED")


class Linker:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def link(self, info: ProgramInfo) -> None:
        for site in info.sites:
            self._backend.registry.require_support(f"bind the callback {site.name!r}")
        if names := ", ".join(map(repr, self.unresolved(info.calls))):
            raise CompileError(
                f"nothing on {self._backend.target.name} resolves the custom calls {names}. "
                "Bind each in callbacks=, or give it a handler with platform.register_ffi"
            )

    def unresolved(self, calls: Mapping[str, bool]) -> list[str]:
        return self._backend.registry.unresolved(calls, self._backend.target, self._has_handler)

    def register(self, name: str, handler: Any) -> None:
        with self._backend.client.in_use():
            self._backend.registry.register(name, handler, self._has_handler)

    def _has_handler(self, name: str) -> bool:
        """Compiles a program that only calls `name`, since a plugin cannot simply be asked."""
        backend, version = self._backend, self._backend.stablehlo_version

        def write_program() -> bytes:
            return helper.call(f"{JOBS}:lone_call", name, version)[0]

        key = Cache.key("handler", {"name": name, "version": str(version)})
        program, first = backend.cache.remember(key, write_program), backend.devices[:1]
        overrides = backend.xla_overrides(CompileOptions())
        options = compile_options.encode([first[0]._id], overrides, replicated=False, shardy=False)
        try:
            backend.client.compile(program, options, first)
        except CompileError as error:
            return error.code not in NO_HANDLER  # a handler may object to the call's operands
        return True
