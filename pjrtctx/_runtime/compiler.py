"""From a program to an Executable, by way of the cache.

The passes are imported only on a miss, because jaxlib is slow to import.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pjrtctx import _records as records
from pjrtctx._compiler.spec import CompileSpec, ProgramInfo
from pjrtctx._drivers import compile_options
from pjrtctx._drivers._native import release_free_memory
from pjrtctx._drivers.device import Device, first_local
from pjrtctx._drivers.handlers import product_kernel
from pjrtctx._errors import ArgumentError, CompileError
from pjrtctx._options import CompileOptions, XlaOverride
from pjrtctx._phases import phase
from pjrtctx._progress import progress
from pjrtctx._runtime import layouts, native_code
from pjrtctx._runtime.backend import Backend
from pjrtctx._runtime.cache import Cache, digest
from pjrtctx._runtime.callbacks import Callbacks
from pjrtctx._runtime.executable import Executable
from pjrtctx._runtime.interrupts import interruptibly
from pjrtctx._runtime.preparation import Compiled, Weights, prepare
from pjrtctx._runtime.source import Source
from pjrtctx._targets.system import logger

Names = Mapping[int, str]

NO_HANDLER = ("NOT_FOUND", "UNIMPLEMENTED")


@dataclass(frozen=True)
class Compiler:
    """Compiles for a platform, with the keywords that the user gave."""

    backend: Backend
    chosen: tuple[Device, ...] = ()  # by default, the first that a program needs
    options: CompileOptions = field(default_factory=CompileOptions)
    callbacks: Callbacks = field(default_factory=dict)
    trust_native: bool = False

    def compile(
        self,
        source: Source,
        recipe: CompileSpec,
        weights: Weights | None = None,
        names: Names | None = None,
    ) -> Executable:
        """`names` replace those of the inputs."""
        client, names = self.backend.client, names or {}
        info, (main, *steps) = interruptibly(client, self.obtain, source, self.complete(recipe))
        plan, signature = info.preparation, info.signature
        free = (at for at in itertools.count() if at not in recipe.weights)
        inputs = tuple(s._replace(name=names.get(next(free), s.name)) for s in signature.inputs)
        info = replace(info, signature=signature._replace(inputs=inputs))
        specs = [
            s if step is not None else s._replace(name=names[at]) for step, at, s in plan.slots
        ]
        devices = self.devices(signature.device_count)
        placements = layouts.placements(info, devices)
        splits = placements[len(inputs) + bool(info.sites) :][: len(specs)]
        with phase("load weights"):
            buffers = prepare(plan, steps, weights, splits, client) if weights else []
        bound = list(zip(specs, buffers, strict=True))
        return Executable(client, main.program, info, devices, placements, bound, self.callbacks)

    def devices(self, count: int) -> tuple[Device, ...]:
        """Those for a program that needs this many."""
        available = self.backend.devices if count == 1 else self.backend.all_devices
        if self.chosen and len(self.chosen) != count:
            raise ArgumentError(
                f"the program needs {count} devices, and {len(self.chosen)} are chosen"
            )
        if count > len(available):
            raise CompileError(
                f"the program needs {count} devices, and {self.backend.target.name} has "
                f"{len(available)}. A CPU can present them: open it with "
                f"ctx.platform('cpu', CreateOptions(cpu_device_count={count}))"
            )
        chosen = self.chosen or available[:count]
        if not any(device.is_local for device in chosen):
            raise ArgumentError(f"the first {count} devices are other processes'; pass devices=")
        return chosen

    def complete(self, recipe: CompileSpec) -> CompileSpec:
        """Adds what the platform and the options decide."""
        passes = self.backend.target.passes if self.options.optimize else ()
        kernel = product_kernel() if "kernels" in passes and self.backend.registry.works else None
        return replace(
            recipe,
            stablehlo_version=self.backend.stablehlo_version,
            matmul_precision=self.options.matmul_precision,
            callbacks=tuple(sorted(self.callbacks)),
            passes=passes,
            on_cpu=self.backend.target.name == "cpu",
            panel_width=kernel[1] if kernel else None,
        )

    def register_ffi(self, name: str, handler: Any) -> None:
        with self.backend.client.in_use():
            self.backend.registry.register(name, handler, self._has_handler)

    def _cache_key(self, source: Source, recipe: CompileSpec) -> str:
        """Everything that decides what is compiled. The cache adds our own build, and jaxlib's."""
        parts = {
            "program": source.digest,
            "recipe": records.encode(recipe),
            "plugin": self.backend.plugin_identity,
            "device": self._devices_identity(),
            "options": records.encode(self._overrides()),
            "flags": self.backend.flags,
            "threads": str(self.backend.threads),
        }
        return Cache.key("program", parts)

    def native_key(self, source: Source, recipe: CompileSpec) -> str:
        """Like the cache's key, but the same on another machine that can run the same code."""
        plugin = replace(
            self.backend.plugin, path=native_code.build_of(Path(self.backend.plugin.path))
        )
        count = source.signature(self.backend.cache, recipe.platform_index).device_count
        device = list(map(self.backend.target.device_identity, self.devices(count)))
        chosen = self.options.graphs, self.options.xla, self.backend.flags, self.backend.threads
        return digest(
            records.encode([recipe, plugin, device, chosen, native_code.own_build()]).encode()
        ).hex()

    def packed(self, source: Source, recipe: CompileSpec) -> bytes:
        """Native code. A program that was deserialized cannot be serialized again."""
        with self.backend.client.in_use():
            stored = self.backend.cache.get(self._cache_key(source, recipe))
            return stored or b"".join(native_code.pack(*self._build(source, recipe)))

    def obtain(self, source: Source, recipe: CompileSpec) -> tuple[ProgramInfo, list[Compiled]]:
        # The processes of a job may compile together, so none may skip it.
        is_alone = all(device.is_local for device in self.backend.all_devices)
        cache = self.backend.cache if is_alone else Cache(False)
        key = self._cache_key(source, recipe)
        with self.backend.client.in_use(), phase("compile"):
            trusted = (
                self.trust_native
                and source.native
                and source.native.get(self.native_key(source, recipe))
            )
            entry = None if self.options.dump_to else trusted or cache.get(key)
            if entry is not None and (restored := self._restore(entry)):
                return restored
            with progress("Compiling"):
                info, programs = self._build(source, recipe)
            if cache.folder is not None:
                with suppress(CompileError):  # not every plugin can serialize every program
                    cache.put(key, *native_code.pack(info, programs))
            return info, programs

    def _restore(self, entry: bytes) -> tuple[ProgramInfo, list[Compiled]] | None:
        info, pieces = native_code.unpack(entry)
        self._link(info)
        try:
            return info, [
                Compiled(self.backend.client.deserialize(code, *where), digest)
                for (digest, code), where in zip(pieces, self._settings(info), strict=False)
            ]
        except CompileError as error:
            logger.info("the plugin refused a stored program, which is compiled again: %s", error)
            return None

    def _build(self, source: Source, recipe: CompileSpec) -> tuple[ProgramInfo, list[Compiled]]:
        from pjrtctx._compiler import pipeline

        release_free_memory()  # or the compile comes on top of it
        dump_to = Path(self.options.dump_to) if self.options.dump_to else None
        with phase("passes"):
            info, programs = pipeline.prepare(source.screened, recipe, dump_to)
        self._link(info)
        compiled = [
            Compiled(
                self.backend.client.compile(code, options, devices), digest(code, options).hex()
            )
            for code, (options, devices) in zip(programs, self._settings(info), strict=False)
        ]
        return replace(info, tilings=layouts.tilings(info, compiled[0].program)), compiled

    def _settings(self, info: ProgramInfo) -> Iterator[tuple[bytes, Sequence[Device]]]:
        """The options and devices of the main program, and then those of any number of steps."""
        devices = self.devices(info.signature.device_count)
        yield self._encode(devices, info, info.xla_options), devices
        first = [first_local(devices)]
        yield from itertools.repeat((self._encode(first, None, info.xla_options), first))

    def _link(self, info: ProgramInfo) -> None:
        """Makes sure that each of the program's custom calls has a handler."""
        for site in info.sites:
            self.backend.registry.require_support(f"bind the callback {site.name!r}")
        if names := ", ".join(map(repr, self.unresolved(info.calls))):
            raise CompileError(
                f"nothing on {self.backend.target.name} resolves the custom calls {names}. "
                "Bind each in callbacks=, or give it a handler with platform.register_ffi"
            )

    def unresolved(self, calls: Mapping[str, bool]) -> list[str]:
        return self.backend.registry.unresolved(calls, self.backend.target, self._has_handler)

    def _devices_identity(self) -> str:
        devices = self.chosen or (*self.backend.devices[:1], *self.backend.all_devices)
        return repr([(self.backend.target.device_identity(d), d.is_local) for d in devices])

    def _overrides(self) -> dict[str, XlaOverride]:
        """The user's flags win over the target's defaults."""
        defaults = self.backend.target.compile_overrides(self.options)
        kept = {name: v for name, v in defaults.items() if f"--{name}" not in self.backend.flags}
        return {**kept, **self.options.xla}

    def _encode(
        self,
        devices: Sequence[Device],
        info: ProgramInfo | None,
        needed: Mapping[str, XlaOverride] = {},
    ) -> bytes:
        return compile_options.encode(
            [device._id for device in devices],
            {**needed, **self._overrides()},
            replicated=info is not None and info.signature.replicated,
            shardy=info is not None and info.shardy,
        )

    def _has_handler(self, name: str) -> bool:
        version = self.backend.stablehlo_version

        def write_probe() -> bytes:
            from pjrtctx._compiler.legalize import custom_calls

            return custom_calls.probe(name, version)

        key = Cache.key("handler", {"name": name, "version": str(version)})
        probe = self.backend.cache.remember(key, write_probe)
        try:
            first = self.backend.devices[:1]
            self.backend.client.compile(probe, self._encode(first, None), first)
        except CompileError as error:
            return error.code not in NO_HANDLER  # a handler may object to the probe's operands
        return True
