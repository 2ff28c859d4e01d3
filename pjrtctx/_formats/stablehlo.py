"""Bare StableHLO, as text or bytecode, and what the formats that wrap it have in common."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pjrtctx._compiler.spec import BYTECODE_MAGIC
from pjrtctx._formats.model_file import ModelFile, Request
from pjrtctx._runtime.source import StableHloSource
from pjrtctx._types.errors import LoadError
from pjrtctx._types.signature import MAX_LEAVES, Leaf
from pjrtctx._types.spec import Signature, TensorSpec
from pjrtctx._types.tree import Tree, leaves

_TEXT = re.compile(
    rb'(\xef\xbb\xbf)?\s*(//|[#!]\w[\w.]*\s*=|"?(builtin\.)?module\b|"?(func|sdy)\.)'
)


def recognizes(path: Path, head: bytes) -> bool:
    return head.startswith(BYTECODE_MAGIC) or bool(_TEXT.match(head))


def read(path: Path, request: Request) -> ModelFile:
    data = path.read_bytes()
    is_bytecode = data.startswith(BYTECODE_MAGIC)
    code = data if is_bytecode else data.decode("utf-8-sig", errors="replace")
    source = StableHloSource(code, request.cache, request.function)
    signature = source.signature()
    args, results = (
        tuple(Leaf(spec.shape, spec.dtype, position) for position, spec in enumerate(specs))
        for specs in (signature.inputs, signature.outputs)
    )
    file = ModelFile(
        format="StableHLO bytecode" if is_bytecode else "StableHLO text",
        source=source,
        function=request.function or "main",
        args=args,
        result=results[0] if len(results) == 1 else results,
    )
    return _checked(file, signature)


def wrapped(code: bytes, platforms: Sequence[str], request: Request, **fields: Any) -> ModelFile:
    """Returns the ModelFile of a format that lists a signature beside its StableHLO.

    Reading the program takes jaxlib, so it is left unchecked if `fields` has its `device_count`.
    """
    index = platforms.index(request.target) if request.target in platforms else 0
    source = StableHloSource(code, request.cache, None, index if len(platforms) > 1 else None)
    file = ModelFile(source=source, platforms=tuple(platforms), **fields)
    return file if "device_count" in fields else _checked(file, source.signature())


def _checked(file: ModelFile, program: Signature) -> ModelFile:
    """Checks the listed signature, and adds the names that the exporter left in the program."""
    constants = [Leaf(each.shape, each.dtype, at) for at, each in file.constants.items()]
    _check_agreement([file.args, file.kwargs, constants], program.inputs, "inputs")
    _check_agreement(file.result, program.outputs, "outputs")
    if max(len(program.inputs), len(program.outputs)) > MAX_LEAVES:
        raise LoadError(f"it has more than {MAX_LEAVES} inputs or outputs")
    names = file.names or tuple(_name(tree, program) for tree in file.args)
    return replace(file, names=names, device_count=program.device_count)


def _name(tree: Tree, program: Signature) -> str | None:
    """JAX names a leaf like `params['fc1']['bias']`."""
    kept = (leaf.position for _, leaf in leaves(tree) if leaf.position is not None)
    name = next((program.inputs[position].name for position in kept), "")
    identifier = re.match(r"(?!arg\d+$)\w+", name)
    return identifier and identifier[0]


def _check_agreement(tree: Tree, specs: Sequence[TensorSpec], kind: str) -> None:
    kept: list[Leaf] = [leaf for _, leaf in leaves(tree) if leaf.position is not None]
    listed = {
        leaf.position: (leaf.dtype, tuple(n if isinstance(n, int) else "?" for n in leaf.shape))
        for leaf in kept
    }
    actual = {position: (spec.dtype, spec.shape) for position, spec in enumerate(specs)}
    if listed != actual or len(kept) != len(specs):
        raise LoadError(f"it is damaged: the {kind} that it lists are not those of its program")
