"""Folders from `torch_xla.stablehlo.save_as_stablehlo`.

`functions/` has the program and a JSON description of it, `data/` an npy file for each parameter,
and `constants/` one for each tensor that tracing made.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pjrtctx._compiler.spec import no_entry_point
from pjrtctx._files.paths import inside, read_json, reading
from pjrtctx._formats import stablehlo
from pjrtctx._formats.model_file import ModelFile, Request
from pjrtctx._types.dtypes import ELEMENT_TYPES
from pjrtctx._types.errors import LoadError
from pjrtctx._types.signature import Leaf
from pjrtctx._types.spec import TensorSpec
from pjrtctx._types.tree import MAX_DEPTH, Tree
from pjrtctx._weights import matching
from pjrtctx._weights.checkpoints import npy

_DTYPES = {element.dtype.name: element.dtype for element in ELEMENT_TYPES} | {
    str(kind): np.dtype(kind)
    for kind in (bool, int, float)  # an unused Python scalar
}


def recognizes(folder: Path, head: bytes) -> bool:
    return folder.is_dir() and any(folder.glob("functions/*.meta"))


def read(folder: Path, request: Request) -> ModelFile:
    functions = {each.stem: each for each in sorted(folder.glob("functions/*.meta"))}
    name = request.function or (next(iter(functions)) if len(functions) == 1 else "forward")
    if (path := functions.get(name)) is None:
        raise LoadError(no_entry_point(functions, request.function))
    with reading(path.with_suffix(".bytecode")) as bytecode:
        flat = replace(stablehlo.read(bytecode, request._replace(function=None)), function=name)
    try:
        return _interpret(folder, read_json(path), flat)
    except LoadError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, RecursionError, StopIteration) as error:
        raise LoadError(f"{path.name} is damaged, or not its program's: {error!r}") from None


def _interpret(folder: Path, meta: Any, flat: ModelFile) -> ModelFile:
    inputs, state, constants = {}, {}, {}
    for location, leaf in zip(meta["input_locations"], flat.args, strict=True):
        if location["type_"] == "parameter":
            state[location["name"]] = leaf
        elif location["type_"] == "constant":
            tensor = npy.describe_file(folder / f"constants/{location['position']:d}")
            spec = TensorSpec("a constant", leaf.shape, leaf.dtype)
            constants[leaf.position] = tensor = matching.typed_as(tensor, spec)
            if not matching.fits(tensor, spec):
                raise LoadError(f"its constant {location['position']} is not {spec}")
        else:
            inputs[location["position"]] = leaf
    for location, unused in meta["unused_inputs"]:
        shape = tuple(size if type(size) is int else "?" for size in unused["shape"])
        inputs[location["position"]] = Leaf(shape, _DTYPES[unused["dtype"]], None)

    ordered = [inputs[position] for position in range(len(inputs))]
    args, kwargs = _whole_tree(meta["input_pytree_spec"], ordered, (ordered, {}))
    outputs = list(flat.result) if isinstance(flat.result, tuple) else [flat.result]
    hidden = {"state": state} if state else {}
    stored = {name: partial(npy.describe_file, inside(folder / "data", name)) for name in state}
    return replace(
        flat,
        format="torch_xla",
        args=(*hidden.values(), *args),
        kwargs={**kwargs},
        result=_whole_tree(meta["output_pytree_spec"], outputs, flat.result),
        names=(*hidden, *(f"arg{index}" for index in range(len(args)))),
        weights=stored if stored and (folder / "data").exists() else None,
        constants=constants,
    )


def _whole_tree(text: str | None, leaves: list[Leaf], default: Tree) -> Tree:
    if text is None:
        return default
    remaining = iter(leaves)
    _, root = json.loads(text)
    tree = _tree(root, remaining, depth=0)
    if next(remaining, None) is not None:
        raise ValueError("more arrays than its signature has")
    return tree


def _tree(node: Any, leaves: Iterator[Leaf], depth: int) -> Tree:
    if depth > MAX_DEPTH:
        raise LoadError(f"its arguments or results are nested more than {MAX_DEPTH} deep")
    if node["type"] is None:
        return next(leaves)
    children = [_tree(child, leaves, depth + 1) for child in node["children_spec"]]
    if node["type"] == "builtins.list":
        return children
    # Dicts, and classes such as Hugging Face's model outputs, list their keys.
    context = node["context"]
    keys = json.loads(context) if isinstance(context, str) and context[:1] == "[" else None
    if keys is not None and all(isinstance(key, str) for key in keys):
        return dict(zip(keys, children, strict=True))
    return tuple(children)
