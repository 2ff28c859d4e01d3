"""Compiles a source for a platform, by way of the cache. On a miss, a helper process does it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from pjrtctx._compiler.spec import CompileSpec, ProgramInfo
from pjrtctx._drivers import compile_options
from pjrtctx._drivers.device import Device, first_local
from pjrtctx._drivers.interface import Program
from pjrtctx._kernels.native import HANDLERS, INSTRUCTION_SET
from pjrtctx._process import helper, records
from pjrtctx._process.phases import phase
from pjrtctx._process.progress import progress
from pjrtctx._runtime import layouts, native_code
from pjrtctx._runtime.backend import Backend
from pjrtctx._runtime.cache import Cache, digest
from pjrtctx._runtime.callbacks import Callbacks
from pjrtctx._runtime.interrupts import interruptibly
from pjrtctx._runtime.linker import Linker
from pjrtctx._runtime.native_code import Compiled, Stored, WeightProgram
from pjrtctx._runtime.source import JOBS, Compilable
from pjrtctx._targets.system import logger
from pjrtctx._types.errors import CompileError
from pjrtctx._types.options import CompileOptions

Where = tuple[bytes, Sequence[Device]]  # the options of a compile, and its devices

_BAD_OPTION = re.compile("No such compile option|While setting option")


@dataclass(frozen=True)
class Compiler:
    """A platform's compiler, with the keywords that the user gave to `load` or `compile`."""

    backend: Backend
    chosen: tuple[Device, ...] = ()  # by default, the first devices that a program needs
    options: CompileOptions = field(default_factory=CompileOptions)
    callbacks: Callbacks = field(default_factory=dict)
    own_cache: Cache | None = None  # in the place of the platform's

    def spec(self, **of_the_model: Any) -> CompileSpec:
        """Returns a CompileSpec with these fields. The platform and options decide the rest."""
        backend = self.backend
        passes = backend.target.passes_for(backend.devices[0]) if self.options.optimize else ()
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

    @property
    def cache(self) -> Cache:
        return self.own_cache or self.backend.cache

    def devices(self, count: int) -> tuple[Device, ...]:
        return self.backend.devices_for(count, self.chosen)

    def compile(
        self, source: Compilable, spec: CompileSpec, trusted: bytes | None = None
    ) -> Compiled:
        """Returns the compiled program. `trusted` is a bundle's native code for this spec."""
        self.backend.client.check_can_compile()
        return interruptibly(self.backend.client, self._compile, source, spec, trusted)

    def native_code(self, source: Compilable, spec: CompileSpec) -> bytes:
        """Returns code for a bundle, with which loading compiles nothing."""
        with self.backend.client.in_use():
            entry = self.cache.get(self._cache_key(source.digest, spec))
            stored = native_code.unpack(entry) if entry else self._build(source, spec)[0]
            where = self._where(stored.info, is_main=False)
            native = [self._weight_program(code, where)[0] for code in stored.weight_programs]
        if not all([stored.native, *native]):
            raise CompileError("the plugin cannot serialize the program")
        return b"".join(native_code.pack(stored._replace(native_weight_programs=native)))

    def key(self, source: str) -> str:
        """Names a source's digest together with all that this compiler would do to it."""
        return self._cache_key(source, self.spec()).removeprefix("program-")

    def native_key(self, spec: CompileSpec, device_count: int) -> str:
        """Like the cache's key, but the same on another machine that can run the same code."""
        return digest(records.encode([spec, self.needs(device_count)]).encode()).hex()

    def needs(self, device_count: int) -> dict[str, str]:
        """Returns a digest of each thing that native code is made for, by its name for users."""
        backend, options = self.backend, self.options
        devices = self.devices(device_count)
        parts = {
            "target": backend.target.name,
            "build of pjrtctx": native_code.own_build(),
            "plugin": backend.plugin_build,
            "kind of device": list(map(backend.target.device_identity, devices)),
            "choice of options": (self.spec(), options.graphs, options.xla),
            "setting of XLA_FLAGS": backend.flags,
        }
        return {name: digest(records.encode(x).encode()).hex()[:32] for name, x in parts.items()}

    def _cache_key(self, program: str, spec: CompileSpec | None) -> str:
        """Everything that decides what is compiled. The cache adds our own build, and jaxlib's."""
        backend = self.backend
        devices = self.chosen or (*backend.devices[:1], *backend.all_devices)
        parts = {
            "program": program,
            "spec": records.encode(spec),
            "plugin": backend.plugin_identity,
            "device": repr([(backend.target.device_identity(d), d.is_local) for d in devices]),
            "options": records.encode(backend.xla_overrides(self.options)),
            "flags": backend.flags,
        }
        return Cache.key("program", parts)

    @property
    def _is_alone(self) -> bool:
        return all(device.is_local for device in self.backend.all_devices)

    @property
    def _cache(self) -> Cache:
        """The processes of a job may compile together, so none may skip it."""
        return self.cache if self._is_alone else Cache(False)

    def _compile(self, source: Compilable, spec: CompileSpec, trusted: bytes | None) -> Compiled:
        key, program = self._cache_key(source.digest, spec), None
        with phase("compile"), ExitStack() as stack:
            if not (entry := trusted or self._cache.get(key)):
                stack.enter_context(self._cache.turn(key))
                entry = self._cache.get(key)
            if entry and not self.options.dump_to:
                stored = native_code.unpack(entry)
                self._link(stored.info)
                program = self._restore(stored.native, self._where(stored.info))
            if program is None:
                with progress("Compiling"):
                    stored, program = self._build(source, spec)
                if stored.native:
                    self._cache.put(key, *native_code.pack(stored))
        return Compiled(stored.info, program, self._on_demand(stored), stored.constants)

    def _on_demand(self, stored: Stored) -> list[WeightProgram]:
        where = self._where(stored.info, is_main=False)

        def load(code: bytes, native: bytes) -> Program:
            with self.backend.client.in_use(), phase("compile"):
                return self._weight_program(code, where, native)[1]

        natives = stored.native_weight_programs or [b""] * len(stored.weight_programs)
        return [
            WeightProgram(digest(code, where[0]).hex(), cache(partial(load, code, native)))
            for code, native in zip(stored.weight_programs, natives, strict=True)
        ]

    def _weight_program(
        self, code: bytes, where: Where, trusted: bytes = b""
    ) -> tuple[bytes, Program]:
        key = self._cache_key(digest(code, where[0]).hex(), None)
        if (native := trusted or self._cache.get(key)) and (found := self._restore(native, where)):
            return native, found
        native, program = self._translate(code, where, {})
        if native:
            self._cache.put(key, native)
        return native, program

    def _link(self, info: ProgramInfo) -> None:
        with self.backend.client.in_use():
            Linker(self.backend).link(info)

    def _restore(self, native: bytes, where: Where) -> Program | None:
        try:
            with self.backend.client.in_use():
                return self.backend.client.deserialize(native, *where)
        except CompileError as error:
            logger.info("the plugin refused a stored program, which is compiled again: %s", error)
            return None

    def _build(self, source: Compilable, spec: CompileSpec) -> tuple[Stored, Program]:
        dump_to = str(Path(self.options.dump_to).absolute()) if self.options.dump_to else None
        with phase("passes"):
            described, code, *rest = helper.call(f"{JOBS}:build", *source.recipe(), spec, dump_to)
        info = records.decode(ProgramInfo, described)
        self._link(info)
        try:
            native, program = self._translate(code, self._where(info), info.calls)
        except CompileError as error:
            # What cuDNN takes depends on its version and on the card, and XLA renames its options.
            group = "libraries" if _BAD_OPTION.search(str(error)) else "cudnn"
            if group not in spec.passes or (group == "cudnn" and b"__cudnn$" not in code):
                raise
            without = "cuDNN's attention" if group == "cudnn" else "our options for XLA"
            logger.info("the program is compiled without %s, after this error: %s", without, error)
            others = tuple(each for each in spec.passes if each != group)
            return self._build(source, replace(spec, passes=others))
        with self.backend.client.in_use():
            info = replace(info, tilings=layouts.tilings(info, program))
        count = len(rest) - len(info.plan.constant_digests)
        return Stored(info, native, rest[:count], rest[count:]), program

    def _translate(
        self, code: bytes, where: Where, calls: Mapping[str, bool]
    ) -> tuple[bytes, Program]:
        """Has the plugin compile. The native code is empty if the plugin cannot give it."""
        backend, native = self.backend, b""
        # A helper has one CPU device, and none of the user's handlers.
        is_plain = calls.keys() <= HANDLERS.keys() and tuple(where[1]) == backend.devices[:1]
        if backend.can_compile_elsewhere() and self._is_alone and is_plain:
            job, threads = "pjrtctx._context.compile_job:compile", int(str(backend.threads))
            for native in helper.call(job, backend.plugin.path, threads, calls, code, where[0]):
                if program := self._restore(native, where):
                    return native, program
        with backend.client.in_use():
            program, native = backend.client.compile(code, *where), b""
            with suppress(CompileError):  # not every plugin can serialize every program
                native = program.serialize()
        return native, program

    def _where(self, info: ProgramInfo, is_main: bool = True) -> Where:
        overrides = self.backend.xla_overrides(self.options, info.xla_options)
        devices = self.devices(info.signature.device_count)
        devices = devices if is_main else (first_local(devices),)
        kind = {"replicated": is_main and info.signature.replicated}
        kind["shardy"] = is_main and info.shardy
        return compile_options.encode([each._id for each in devices], overrides, **kind), devices
