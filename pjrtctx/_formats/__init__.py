"""Recognises a model by its content. Each format has a module."""

from pathlib import Path

from pjrtctx._errors import LoadError
from pjrtctx._files import foreign, foreign_folder, read_head
from pjrtctx._formats import bundle, jax_export, stablehlo, torch_xla, torchax
from pjrtctx._formats.model_file import Describe, ModelFile

SUPPORTED = (
    "pjrtctx loads files from jax.export and torchax, torch_xla's saved folders, StableHLO "
    "text and bytecode, and its own bundles"
)


def read(path: Path, describe: Describe) -> ModelFile:
    if path.is_dir():
        if torch_xla.recognizes(path):
            return torch_xla.read(path, describe)
        raise LoadError(f"it is {foreign_folder(path)}. {SUPPORTED}")
    head = read_head(path)
    if head.startswith(bundle.MAGIC):
        return bundle.read(path)
    if stablehlo.recognizes(head):
        return stablehlo.read(path.read_bytes(), describe)
    if jax_export.recognizes(head):
        return torchax.refine(jax_export.read(path.read_bytes()))
    raise LoadError(f"it is {foreign(head)}. {SUPPORTED}")
