"""Compiles a source for a platform, by way of the cache.

The passes are imported only on a miss, because jaxlib is slow to import.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pjrtctx._compiler.spec import CompileSpec, ProgramInfo
from pjrtctx._drivers import compile_options
from pjrtctx._drivers._native import release_free_memory
from pjrtctx._drivers.device import Device, first_local
from pjrtctx._kernels.native import INSTRUCTION_SET
from pjrtctx._process import records
from pjrtctx._process.phases import phase
from pjrtctx._process.progress import progress
from pjrtctx._runtime import layouts, native_code
from pjrtctx._runtime.backend import Backend
from pjrtctx._runtime.cache import Cache, digest
from pjrtctx._runtime.callbacks import Callbacks
from pjrtctx._runtime.interrupts import interruptibly
from pjrtctx._runtime.linker import Linker
from pjrtctx._runtime.native_code import Compiled
from pjrtctx._runtime.source import Source
from pjrtctx._targets.system import logger
from pjrtctx._types.errors import CompileError
from pjrtctx._types.options import CompileOptions


@dataclass(frozen=True)
class Compiler:
    """A platform's compiler, with the keywords that the user gave to `load` or `compile`."""

    backend: Backend
    chosen: tuple[Device, ...] = ()  # by default, the first devices that a program needs
    options: CompileOptions = field(default_factory=CompileOptions)
    callbacks: Callbacks = field(default_factory=dict)

    def spec(self, **of_the_model: Any) -> CompileSpec:
        """Returns a CompileSpec with these fields. The platform and options decide the rest."""
        backend = self.backend
        passes = backend.target.passes if self.options.optimize else ()
        has_kernels = "kernels" in passes and backend.registry.works
        return CompileSpec(
            target=backend.target.name,
            stablehlo_version=backend.stablehlo_version,
            instruction_set=INSTRUCTION_SET if has_kernels else None,
            passes=passes,
            matmul_precision=self.options.matmul_precision,
            callbacks=tuple(sorted(self.callbacks)),
            **of_the_model,
        )

    def devices(self, count: int) -> tuple[Device, ...]:
        return self.backend.devices_for(count, self.chosen)

    def compile(self, source: Source, spec: CompileSpec, trusted: bytes | None = None) -> Compiled:
        """Returns the compiled program. `trusted` is a bundle's native code for this spec."""
        self.backend.client.check_can_compile()
        return interruptibly(self.backend.client, self._compile, source, spec, trusted)

    def native_code(self, source: Source, spec: CompileSpec) -> bytes:
        """Returns code for a bundle. A program that was deserialized cannot be serialized again."""
        with self.backend.client.in_use():
            stored = self.backend.cache.get(self._cache_key(source, spec))
            return stored or b"".join(native_code.pack(self._build(source, spec)))

    def native_key(self, spec: CompileSpec, device_count: int) -> str:
        """Like the cache's key, but the same on another machine that can run the same code."""
        backend = self.backend
        plugin = replace(backend.plugin, path=native_code.build_of(Path(backend.plugin.path)))
        devices = list(map(backend.target.device_identity, self.devices(device_count)))
        choices = self.options.graphs, self.options.xla, backend.flags, backend.threads
        parts = [spec, plugin, devices, choices, native_code.own_build()]
        return digest(records.encode(parts).encode()).hex()

    def _cache_key(self, source: Source, spec: CompileSpec) -> str:
        """Everything that decides what is compiled. The cache adds our own build, and jaxlib's."""
        backend = self.backend
        devices = self.chosen or (*backend.devices[:1], *backend.all_devices)
        parts = {
            "program": source.digest,
            "spec": records.encode(spec),
            "plugin": backend.plugin_identity,
            "device": repr([(backend.target.device_identity(d), d.is_local) for d in devices]),
            "options": records.encode(backend.xla_overrides(self.options)),
            "flags": backend.flags,
            "threads": str(backend.threads),
        }
        return Cache.key("program", parts)

    def _compile(self, source: Source, spec: CompileSpec, trusted: bytes | None) -> Compiled:
        # The processes of a job may compile together, so none may skip it.
        is_alone = all(device.is_local for device in self.backend.all_devices)
        cache = self.backend.cache if is_alone else Cache(False)
        key = self._cache_key(source, spec)
        with self.backend.client.in_use(), phase("compile"):
            entry = None if self.options.dump_to else trusted or cache.get(key)
            if entry is not None and (restored := self._restore(entry)):
                return restored
            with progress("Compiling"):
                compiled = self._build(source, spec)
            if cache.folder is not None:
                with suppress(CompileError):  # not every plugin can serialize every program
                    cache.put(key, *native_code.pack(compiled))
            return compiled

    def _restore(self, entry: bytes) -> Compiled | None:
        compiled, codes = native_code.unpack(entry)
        Linker(self.backend).link(compiled.info)
        try:
            pairs = zip(codes, self._settings(compiled.info), strict=False)
            programs = [self.backend.client.deserialize(code, *where) for code, where in pairs]
        except CompileError as error:
            logger.info("the plugin refused a stored program, which is compiled again: %s", error)
            return None
        return compiled._replace(programs=programs)

    def _build(self, source: Source, spec: CompileSpec) -> Compiled:
        release_free_memory()  # or the compile comes on top of it
        with phase("passes"):
            lowered = source.lower(spec)
            from pjrtctx._compiler import pipeline

            dump_to = Path(self.options.dump_to) if self.options.dump_to else None
            info, codes, constants = pipeline.run(lowered, spec, dump_to)
        Linker(self.backend).link(info)
        pairs = list(zip(codes, self._settings(info), strict=False))
        programs = [self.backend.client.compile(code, *where) for code, where in pairs]
        digests = tuple(digest(code, options).hex() for code, (options, _) in pairs)
        info = replace(info, tilings=layouts.tilings(info, programs[0]))
        return Compiled(info, programs, digests, constants)

    def _settings(self, info: ProgramInfo) -> Iterator[tuple[bytes, Sequence[Device]]]:
        """Yields the options and devices of the main program, and then those of every step."""
        overrides = {**info.xla_options, **self.backend.xla_overrides(self.options)}

        def settings(devices: Sequence[Device], **kind: bool) -> tuple[bytes, Sequence[Device]]:
            return compile_options.encode([d._id for d in devices], overrides, **kind), devices

        devices = self.devices(info.signature.device_count)
        yield settings(devices, replicated=info.signature.replicated, shardy=info.shardy)
        yield from itertools.repeat(
            settings([first_local(devices)], replicated=False, shardy=False)
        )
