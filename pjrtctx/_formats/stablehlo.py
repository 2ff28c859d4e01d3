"""Bare StableHLO, as text or bytecode. Its signature is that of `main`."""

import re

from pjrtctx._compiler.spec import BYTECODE_MAGIC
from pjrtctx._formats.model_file import Describe, Leaf, ModelFile
from pjrtctx._runtime.source import Source

_TEXT = re.compile(
    rb'(\xef\xbb\xbf)?\s*(//|[#!]\w[\w.]*\s*=|"?(builtin\.)?module\b|"?(func|sdy)\.)'
)


def recognizes(head: bytes) -> bool:
    return head.startswith(BYTECODE_MAGIC) or bool(_TEXT.match(head))


def read(data: bytes, describe: Describe) -> ModelFile:
    is_bytecode = data.startswith(BYTECODE_MAGIC)
    source = Source(data if is_bytecode else data.decode("utf-8-sig", errors="replace"))
    signature = describe(source)
    args, results = (
        tuple(Leaf(spec.shape, spec.dtype, position) for position, spec in enumerate(specs))
        for specs in (signature.inputs, signature.outputs)
    )
    return ModelFile(
        format="StableHLO bytecode" if is_bytecode else "StableHLO text",
        source=source,
        args=args,
        result=results[0] if len(results) == 1 else results,
    )
