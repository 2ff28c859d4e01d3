"""A model's executables: one for each set of shapes that it is called with."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pjrtctx._compiler.spec import MAX_KNOWN_INPUT, CompileSpec, NeedsValues
from pjrtctx._model import symbols
from pjrtctx._model.binding import Binding, Shapes
from pjrtctx._process.progress import progress
from pjrtctx._runtime.compiler import Compiler
from pjrtctx._runtime.executable import Executable
from pjrtctx._types.errors import CompileError
from pjrtctx._weights.attach import BoundWeights
from pjrtctx._weights.store import WeightStore

MAX_SPECIALIZATIONS = 32  # apart from those that are kept
MAX_KEPT = 1024
COMPILES_AT_ONCE = 4


class Specializations:
    """Compiles a model for each new shape, and finds the executable again.

    Attributes:
        static: The indices of the passed arrays whose values are part of a specialisation.
    """

    def __init__(
        self, binding: Binding, compiler: Compiler, store: WeightStore, trust_native: bool
    ) -> None:
        self.binding, self._compiler = binding, compiler
        self.devices = compiler.devices(binding.file.device_count)
        self._trusted = binding.file.native if trust_native else {}
        self._weights = BoundWeights(compiler.backend, store, binding.weights, self.devices)
        self._resident = self._weights.resident()
        self._ready = OrderedDict[Hashable, Executable]()  # the most recently used is last
        self._specs: dict[Hashable, CompileSpec] = {}
        self._kept: set[Hashable] = set()
        self._compiling: dict[Hashable, threading.RLock] = {}
        self._lock = threading.Lock()
        self._note_static()
        self.only: Executable | None = None  # the executable of a model that needs only one
        self._compiles_later = False
        passed = binding.passed.values()
        if not symbols.any_in(passed) and not self.static:
            with suppress(NeedsValues):
                self.only = self.get(tuple(spec._sizes for spec in passed))
        if self.only is None:
            self._compiles_later = True
            self._weights.snapshot()

    def find(self, shapes: Shapes, values: Sequence[Any] | None = None) -> Executable | None:
        """Returns the executable for these shapes if it is ready. This never waits."""
        key = self._key(shapes, values) if self.static else shapes
        try:
            self._ready.move_to_end(key)
            return self._ready[key]
        except KeyError:
            return None

    def get(
        self, shapes: Shapes, values: Sequence[Any] | None = None, keep: bool = False
    ) -> Executable:
        """Returns the executable for these shapes. Threads share the compile of a new one."""
        if values is not None:  # whose owner may change them while the compile goes on
            values = [np.array(each) if _may_be_known(each) else each for each in values]
        with self._compiling.setdefault(key := self._key(shapes, values), threading.RLock()):
            try:
                return self.find(shapes, values) or self._compile(shapes, values, keep)
            finally:
                self._compiling.pop(key, None)

    def get_all(self, every: Sequence[Shapes], keep: bool) -> list[Executable]:
        """Compiles several side by side."""
        if len(every) == 1:
            return [self.get(every[0], keep=keep)]
        self._compiler.backend.client.check_can_compile()  # which the pool's threads cannot tell
        pool = ThreadPoolExecutor(min(COMPILES_AT_ONCE, len(every)), "pjrtctx-compile")
        try:
            with progress(f"Compiling {len(every)} shapes", len(every)) as advance:
                futures = [pool.submit(self.get, shapes, keep=keep) for shapes in every]
                for future in as_completed(futures):
                    future.result()
                    advance(1)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return [future.result() for future in futures]

    def save(self, path: Path, with_weights: bool, buckets: Mapping[str, Sequence[int]]) -> None:
        native = {}
        for spec in list(self._specs.values()):
            with suppress(CompileError):  # not every plugin can serialize every program
                code = self._compiler.native_code(self.binding.file.source, spec)
                native[self._compiler.native_key(spec, len(self.devices))] = code
        self.binding.save(path, with_weights, native, buckets)

    def _key(self, shapes: Shapes, values: Sequence[Any] | None) -> Hashable:
        if not self.static or values is None:
            return shapes
        return shapes, *((at, np.asarray(values[at]).tobytes()) for at in self.static)

    def _note_static(self) -> None:
        passed = enumerate(self.binding.passed)
        self.static = [index for index, position in passed if position in self.binding.known]

    def _compile(self, shapes: Shapes, values: Sequence[Any] | None, keep: bool) -> Executable:
        binding, compiler = self.binding, self._compiler
        try:
            spec, compiled = binding.compile(
                compiler, shapes, values, self._resident, self._trusted
            )
        finally:
            self._note_static()
        executable = self._weights.attach(compiled, binding.names, compiler.callbacks)
        if not self._compiles_later:
            for weight in binding.weights.values():
                weight.let_go()
        with self._lock:
            key = self._key(shapes, values)
            self._ready[key], self._specs[key] = executable, spec
            if keep and len(self._kept) < MAX_KEPT:
                self._kept.add(key)
            if len(self._ready) > MAX_SPECIALIZATIONS + len(self._kept):
                oldest = next(each for each in list(self._ready) if each not in self._kept)
                del self._ready[oldest], self._specs[oldest]
        return executable


def _may_be_known(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size <= MAX_KNOWN_INPUT
