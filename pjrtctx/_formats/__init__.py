"""The table of model formats. A file is recognised by its content, never by its name."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Protocol

from pjrtctx._compiler.spec import no_entry_point
from pjrtctx._files.paths import foreign, foreign_folder, read_head, reading
from pjrtctx._formats.model_file import ModelFile, Request
from pjrtctx._types.errors import CompileError, LoadError


class Format(Protocol):
    def recognizes(self, path: Path, head: bytes) -> bool:
        """`head` is the start of the file, and is empty for a folder."""

    def read(self, path: Path, request: Request) -> ModelFile: ...


# The modules, in the order in which they are asked. Each is imported when its turn comes.
FORMATS = "onnx", "bundle", "stablehlo", "jax_export", "torch_xla"

SUPPORTED = (
    "pjrtctx loads ONNX, files from jax.export and torchax, torch_xla's saved folders, "
    "StableHLO text and bytecode, and its own bundles"
)


def read(path: Path, request: Request) -> ModelFile:
    with reading(path):
        head = b"" if path.is_dir() else read_head(path)
        formats: Iterator[Format] = (import_module(f"{__name__}.{name}") for name in FORMATS)
        format = next((each for each in formats if each.recognizes(path, head)), None)
        if format is None:
            kind = foreign_folder(path) if path.is_dir() else foreign(head)
            raise LoadError(f"it is {kind}. {SUPPORTED}")
        try:
            file = format.read(path, request)
        except CompileError as error:
            raise LoadError(str(error)) from None
        if request.function not in (None, file.function):
            raise LoadError(no_entry_point([file.function], request.function))
        return file
