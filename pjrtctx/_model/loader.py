"""Compiles the programs of one model, gives them its weights, and keeps those in use."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

from pjrtctx._compiler.spec import CompileSpec, Narrowed, ProgramInfo
from pjrtctx._drivers.device import first_local
from pjrtctx._drivers.interface import Program
from pjrtctx._formats.model_file import ModelFile
from pjrtctx._model.binding import Binding, Shapes
from pjrtctx._process import forking, records
from pjrtctx._process.progress import progress
from pjrtctx._runtime.cache import digest
from pjrtctx._runtime.compiler import Compiler
from pjrtctx._runtime.executable import Executable
from pjrtctx._runtime.source import Compilable
from pjrtctx._targets.system import logger
from pjrtctx._types.dtypes import BY_DTYPE
from pjrtctx._types.errors import ArgumentError, CompileError
from pjrtctx._weights.attach import BoundWeights
from pjrtctx._weights.store import WeightStore

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

ALWAYS_PACKED_BYTES = 16 * 2**20
MAX_PROGRAMS = 32  # for a model or a stage, apart from those that are kept
MAX_KEPT = 1024
COMPILES_AT_ONCE = 4
# Among a bundle's native code, these keys are not those of programs.
NOTE, NEEDS = "catalogue-", "catalogue-needs"


def program_count(native: Iterable[str]) -> int:
    return sum(not key.startswith(NOTE) for key in native)


def misfit(file: ModelFile, compiler: Compiler) -> str:
    """Returns why a bundle's native code is of no use to this compiler, or else ""."""
    stored: Mapping[str, str] = {}
    with suppress(KeyError, ValueError):
        stored = records.decode(dict, file.native[NEEDS])
    if not stored:
        return "it was compiled for another build of pjrtctx"
    needs = compiler.needs(file.device_count).items()
    other = next((name for name, value in needs if stored.get(name) != value), None)
    return f"it was compiled for another {other}" if other else ""


class Job(NamedTuple):
    source: Compilable
    part: str  # what it makes of the model's own source, which a bundle stores in another form
    weights: Mapping[int, int]  # for each position in the program, the one in the model
    names: Mapping[int, str]  # of the program's inputs
    donated: tuple[int, ...]
    shapes: Shapes | None = None  # if the source's own are symbolic
    aliases: tuple[tuple[int, int], ...] = ()  # each cache among the inputs, with its output


class Loaded:
    executable: Executable  # which a program for an absent device lacks

    def __init__(self, job: Job, spec: CompileSpec, info: ProgramInfo, program: Program) -> None:
        self.job, self.spec, self.info, self.program = job, spec, info, program


class Loader:
    """Without a store it only compiles, as is needed for a device that this machine lacks."""

    def __init__(
        self,
        binding: Binding,
        compiler: Compiler,
        store: WeightStore | None,
        trust_native: bool = False,
    ) -> None:
        self.binding, self.backend = binding, compiler.backend
        self.devices = compiler.devices(binding.file.device_count)
        self.compiler = replace(compiler, chosen=self.devices)  # named or not, they have one key
        self.device = first_local(self.devices)
        self.trusted: Mapping[str, bytes] = {}
        if native := binding.file.native:
            why = misfit(binding.file, compiler) if trust_native else "trust_native is not set"
            self.trusted = {} if why else native
            if why and program_count(native):
                level = logging.WARNING if trust_native else logging.INFO
                logger.log(level, "the native code in %s is not used: %s", binding.path, why)
        if store and self.device.target == "cpu" and len(self.devices) == 1:
            has_kernels = compiler.spec().instruction_set is not None
            binding.weights = {
                at: store.shared(each, narrows=has_kernels and binding.is_matrix(each))
                for at, each in binding.weights.items()
            }
        self._weights = store and BoundWeights(self.backend, store, binding.weights, self.devices)
        # Packing briefly needs two copies of a tensor. Very large tensors are left unpacked, so
        # that they do not set the load's peak memory.
        most = max(ALWAYS_PACKED_BYTES, sum(w.nbytes for w in binding.weights.values()) // 5)
        resident = self._weights.resident if self._weights else set()
        self.in_place = {n for n, w in binding.weights.items() if w in resident or w.nbytes > most}

    def load(self, job: Job) -> Loaded:
        spec = self.compiler.spec(
            shapes=job.shapes,
            donate=job.donated,
            weights=tuple(job.weights),
            in_place=tuple(new for new, old in job.weights.items() if old in self.in_place),
            narrowed=tuple(
                Narrowed(new, BY_DTYPE[weight.dtype].mlir)
                for new, old in job.weights.items()
                if (weight := self.binding.weights[old]).is_narrowed
            ),
        )
        code = self.trusted.get(self._native_key(job, spec)) if self.trusted else None
        if self.trusted and not code:
            logger.info("%s has no native code for these sizes and weights", self.binding.path)
        try:
            compiled = self.compiler.compile(job.source, spec, code)
        except ArgumentError as error:
            raise ArgumentError(self.binding.with_names(str(error)), error.code) from None
        loaded = Loaded(job, spec, compiled.info, compiled.program)
        if self._weights:
            weights = self._weights.part(job.weights)
            loaded.executable = weights.attach(compiled, job.names, self.compiler.callbacks)
        return loaded

    def hold_weights(self) -> None:
        """Takes in every weight, for a model that will compile again later."""
        if self._weights:
            self._weights.snapshot()

    def native_code(self, programs: Iterable[Loaded]) -> dict[str, bytes]:
        """Returns what a bundle stores of these programs."""
        native = {}
        for each in programs:
            with suppress(CompileError):  # not every plugin can serialize every program
                code = self.compiler.native_code(each.job.source, each.spec)
                native[self._native_key(each.job, each.spec)] = code
        needs = records.encode(self.compiler.needs(len(self.devices))).encode()
        return native and {**native, NEEDS: needs}

    def side_by_side(self, compile: Callable[[Shapes], T], every: Sequence[Shapes]) -> list[T]:
        if len(every) == 1:
            return [compile(every[0])]
        self.backend.client.check_can_compile()  # which the pool's threads cannot tell
        pool = ThreadPoolExecutor(min(COMPILES_AT_ONCE, len(every)), "pjrtctx-compile")
        try:
            with progress(f"Compiling {len(every)} shapes", len(every)) as advance:
                futures = [pool.submit(compile, shapes) for shapes in every]
                for future in as_completed(futures):
                    future.result()
                    advance(1)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return [future.result() for future in futures]

    def _native_key(self, job: Job, spec: CompileSpec) -> str:
        key = self.compiler.native_key(spec, len(self.devices))
        return digest(key.encode(), job.part.encode()).hex()


class Programs(Generic[K, T]):
    """The programs that are ready. The least recently used goes when there are too many."""

    def __init__(self) -> None:
        self._ready = OrderedDict[K, T]()
        self._kept: set[K] = set()
        self._compiling: dict[K, forking.Lock] = {}
        self._lock = forking.Lock()

    def all(self) -> list[T]:
        with self._lock:
            return list(self._ready.values())

    def find(self, key: K) -> T | None:
        """Never waits for a compile."""
        with self._lock:
            if (found := self._ready.get(key)) is not None:
                self._ready.move_to_end(key)
            return found

    def get(self, key: K, compile: Callable[[], T], keep: bool = False) -> T:
        """Threads share the compile of a new program."""
        with self._compiling.setdefault(key, forking.Lock()):
            try:
                return self._add(key, self.find(key) or compile(), keep)
            finally:
                self._compiling.pop(key, None)

    def _add(self, key: K, program: T, keep: bool) -> T:
        with self._lock:
            self._ready[key] = program
            if keep and len(self._kept) < MAX_KEPT:
                self._kept.add(key)
            if len(self._ready) > MAX_PROGRAMS + len(self._kept):
                del self._ready[next(each for each in self._ready if each not in self._kept)]
        return program
