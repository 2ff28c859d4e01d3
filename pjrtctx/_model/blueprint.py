"""What a model's executables, and its bundle, are made from."""

import weakref
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pjrtctx._compiler.spec import CompileSpec
from pjrtctx._errors import ArgumentError, CompileError
from pjrtctx._formats import bundle
from pjrtctx._model import parameters, symbols
from pjrtctx._model.reading import Reading, Shapes
from pjrtctx._runtime.compiler import Compiler
from pjrtctx._runtime.executable import Executable
from pjrtctx._runtime.source import Source
from pjrtctx._weights.upload import Uploader


class Blueprint:
    def __init__(self, compiler: Compiler, reading: Reading) -> None:
        self.compiler, self.reading = compiler, reading
        self.devices = compiler.devices(reading.device_count)
        self._weights = Uploader(compiler.backend, reading.tensors, self.devices)
        self._shared = set(filter(self._weights.is_resident, reading.tensors))
        self._recipes: weakref.WeakKeyDictionary[Executable, CompileSpec] = (
            weakref.WeakKeyDictionary()
        )
        self._binding = None
        if symbols.any_in(reading.passed) and len(self.devices) == 1:
            # Every specialisation shares these, the later ones too.
            self._binding = compiler.backend.client.bind([*self._weights.fetch_all().values()])

    def compile(self, shapes: Shapes) -> Executable:
        names = {position: spec.name for position, spec in self.reading.inputs.items()}
        recipe = self.reading.recipe_for(shapes, self._shared)
        executable = self.compiler.compile(self.reading.file.source, recipe, self._weights, names)
        self._recipes[executable] = recipe
        if self._binding is None:
            self._weights.let_go(buffer for _, buffer in executable._weights)
        return executable

    def save(self, path: Path, with_weights: bool) -> None:
        compiled = {}
        for recipe in map(self.compiler.complete, list(self._recipes.values())):
            with suppress(CompileError):  # not every plugin can serialize every program
                code = self.compiler.packed(self.reading.file.source, recipe)
                compiled[self.compiler.native_key(self.reading.file.source, recipe)] = code
        save(self.reading, path, with_weights, compiled)


def save(reading: Reading, path: Path, with_weights: bool, compiled: dict[str, bytes]) -> None:
    """Constants are part of the program, so they always go in."""
    constants = reading.file.constants or {}
    free = {each.name for each in reading.free}
    bound = [
        each
        for each in reading.parameters
        if with_weights and each.name not in free and not (constants and each.name == "constants")
    ]
    if with_weights and not bound and reading.likely_weights:
        raise ArgumentError("no weights were given to the model, so none can go in the bundle")
    tensors = {at: reading.tensors[at] for at in parameters.program_inputs(bound)}
    file = replace(
        reading.file,
        source=Source(reading.file.source.code, compiled),
        names=tuple(each.name for each in reading.parameters if not each.keyword),
        bound=(tuple(each.name for each in bound), tensors),
    )
    bundle.write(file, path)
