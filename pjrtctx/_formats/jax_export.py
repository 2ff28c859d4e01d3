"""Files from `jax.export`, of every schema version. torchax writes them too."""

import json
import re
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from pjrtctx._formats import stablehlo, torchax
from pjrtctx._formats.flatbuffer import Table
from pjrtctx._formats.model_file import ModelFile, Request
from pjrtctx._types.errors import LoadError
from pjrtctx._types.signature import MAX_LEAVES, Leaf
from pjrtctx._types.tree import MAX_DEPTH, Tree

NEWEST_CALLING_CONVENTION = 10


class Exported(IntEnum):
    """The fields that we read. Schemas only ever add fields."""

    SCHEMA_VERSION = 0
    FUNCTION_NAME = 1
    IN_TREE = 2
    IN_AVALS = 3
    OUT_TREE = 4
    OUT_AVALS = 5
    PLATFORMS = 9
    MODULE = 13
    CALLING_CONVENTION = 14
    KEPT_INPUTS = 15
    UNIQUE_AVALS = 19
    IN_AVAL_INDICES = 22
    OUT_AVAL_INDICES = 23


class TreeField(IntEnum):
    KIND, CHILDREN, KEYS, CUSTOM_NAME, CUSTOM_DATA = range(5)


class TreeKind(IntEnum):
    LEAF, NONE, TUPLE, LIST, DICT, CUSTOM = range(6)


class AvalField(IntEnum):
    KIND, SHAPE, DTYPE = range(3)


# By their number in the schema. JAX's float0 is lowered to bool.
_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128", "bfloat16", "int4", "uint4"),
    *("float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    *("bool", "float8_e4m3", "float8_e3m4", "float8_e8m0fnu", "float4_e2m1fn"),
)
# A random key is passed as its `jax.random.key_data`: this many uint32 words.
_KEY_WORDS = {27: 2, 28: 4, 29: 4}


def recognizes(path: Path, head: bytes) -> bool:
    """There is no magic number, but the root table and its list of fields come first."""
    root, fields_before = (int.from_bytes(head[:4], "little"), 0)
    if 8 <= root <= 128 and root % 4 == 0 and len(head) >= root + 4:
        fields_before = int.from_bytes(head[root : root + 4], "little")
    size = int.from_bytes(head[root - fields_before :][:2], "little")
    return 4 + 2 * Exported.MODULE < size == fields_before < root


def read(path: Path, request: Request) -> ModelFile:
    exported = Table(path.read_bytes())
    if (version := exported.number(Exported.CALLING_CONVENTION, 2)) > NEWEST_CALLING_CONVENTION:
        raise LoadError(
            f"it has JAX's calling convention {version}, and pjrtctx knows those up to "
            f"{NEWEST_CALLING_CONVENTION}; upgrade pjrtctx"
        )
    kept = {index: at for at, index in enumerate(exported.numbers(Exported.KEPT_INPUTS, 2))}
    inputs = _avals(exported, Exported.IN_AVALS, Exported.IN_AVAL_INDICES)
    outputs = _avals(exported, Exported.OUT_AVALS, Exported.OUT_AVAL_INDICES)
    arguments = _whole_tree(
        exported.table(Exported.IN_TREE), [_leaf(a, kept.get(n)) for n, a in enumerate(inputs)]
    )
    result = _whole_tree(
        exported.table(Exported.OUT_TREE), [_leaf(aval, n) for n, aval in enumerate(outputs)]
    )
    schema = exported.number(Exported.SCHEMA_VERSION, 2)
    match arguments:
        case (tuple(args), dict(kwargs)):
            file = stablehlo.wrapped(
                exported.blob(Exported.MODULE),
                exported.texts(Exported.PLATFORMS),
                request,
                format="jax.export",
                producer=f"schema {schema}, calling convention {version}",
                args=args,
                names=_parameter_names(exported.text(Exported.FUNCTION_NAME), len(args)),
                kwargs=kwargs,
                result=result,
            )
            return torchax.refine(file)
    raise LoadError("it is damaged: its inputs are not positional and keyword arguments")


def _parameter_names(function: str, count: int) -> tuple[str, ...]:
    """`export.save` writes them after the function's name, as in "encode(model, ids)"."""
    listed = re.fullmatch(r"[^(]*\(([\w, ]+)\)", function)
    names = tuple(listed[1].split(", ")) if listed else ()
    return names if len(names) == count else ()


def _avals(exported: Table, listed: int, indexed: int) -> list[Table]:
    """Schema 10 and later list each distinct type once, and refer to it by index."""
    indices = exported.numbers(indexed, 4)
    avals = exported.tables(Exported.UNIQUE_AVALS if indices else listed)
    if max(len(indices), len(avals)) > MAX_LEAVES:
        raise LoadError(f"it has more than {MAX_LEAVES} inputs or outputs")
    if any(index >= len(avals) for index in indices):
        raise LoadError("it is damaged: an input or output has no type")
    return [avals[index] for index in indices] or avals


def _leaf(aval: Table, position: int | None) -> Leaf:
    shape = tuple(map(_size, aval.texts(AvalField.SHAPE)))
    code = aval.number(AvalField.DTYPE, 1)
    if code in _KEY_WORDS:
        return Leaf((*shape, _KEY_WORDS[code]), np.dtype(np.uint32), position)
    if code >= len(_DTYPES):
        raise LoadError(f"it uses JAX's dtype number {code}, which pjrtctx does not know")
    return Leaf(shape, np.dtype(_DTYPES[code]), position)


def _size(text: str) -> int | str:
    return int(text) if text.isdecimal() and len(text) < 20 else text


def _whole_tree(node: Table, leaves: list[Leaf]) -> Tree:
    remaining = iter(leaves)
    tree = _tree(node, remaining, depth=0)
    if next(remaining, None) is not None:
        raise LoadError("it is damaged: it has more types than arrays")
    return tree


def _tree(node: Table, leaves: Iterator[Leaf], depth: int) -> Tree:
    if depth > MAX_DEPTH:
        raise LoadError(f"its arguments or results are nested more than {MAX_DEPTH} deep")
    children = [_tree(child, leaves, depth + 1) for child in node.tables(TreeField.CHILDREN)]
    match node.number(TreeField.KIND, 1):
        case TreeKind.LEAF if not children and (leaf := next(leaves, None)):
            return leaf
        case TreeKind.NONE if not children:
            return None
        case TreeKind.LIST:
            return children
        case TreeKind.DICT:
            return _dict(node.texts(TreeField.KEYS), children)
        case TreeKind.CUSTOM if node.text(TreeField.CUSTOM_NAME) == "collections.OrderedDict":
            try:
                return _dict(json.loads(node.text(TreeField.CUSTOM_DATA)), children)
            except (json.JSONDecodeError, RecursionError):
                pass
        case TreeKind.TUPLE | TreeKind.CUSTOM:  # a class of the exporter's becomes its fields
            return tuple(children)
    raise LoadError("it is damaged: its arguments or results do not form a tree")


def _dict(keys: Any, children: list[Tree]) -> dict[str, Tree]:
    named = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
    if not named or not len(set(keys)) == len(keys) == len(children):
        raise LoadError("it is damaged: a dict's keys do not match its values")
    return dict(zip(keys, children, strict=True))
