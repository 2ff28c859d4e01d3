"""Our own `.pjrtx` files. docs/bundles.md describes the format, which later releases must read."""

import hashlib
import json
import struct
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pjrtctx._files.paths import MAX_JSON_BYTES, writing
from pjrtctx._formats import onnx, stablehlo
from pjrtctx._formats.model_file import ModelFile, Request
from pjrtctx._formats.onnx.source import OnnxSource
from pjrtctx._process.progress import progress
from pjrtctx._types.dtypes import ELEMENT_TYPES
from pjrtctx._types.errors import Error, LoadError
from pjrtctx._types.signature import Leaf
from pjrtctx._types.tree import MAX_DEPTH, Tree
from pjrtctx._weights.tensor import CHUNK_BYTES, Tensor, in_file

MAGIC, VERSION = b"PJRTX\r\n\x1a", 2  # a transfer as text would change those last bytes

_HEAD, _TAIL = struct.Struct("<8sQ"), struct.Struct("<Q32s")
_DTYPES = {element.dtype.name: element.dtype for element in ELEMENT_TYPES}


def recognizes(path: Path, head: bytes) -> bool:
    return head.startswith(MAGIC)


def write(model: ModelFile, path: Path) -> None:
    names, tensors = model.bound or ((), {})
    constants = model.constants
    total = sum(tensor.nbytes for tensor in (*tensors.values(), *constants.values()))
    with writing(path) as file, progress("Writing the bundle", total) as advance:
        checksum = hashlib.sha256()

        def put(data: Any) -> list[int]:
            checksum.update(data)
            return [file.tell(), file.write(data)]

        def put_tensor(tensor: Tensor) -> dict[str, Any]:
            data = put(np.ravel(tensor.read()).astype(tensor.dtype, copy=False).view(np.uint8).data)
            advance(tensor.nbytes)
            return {"dtype": tensor.dtype.name, "shape": tensor.shape, "data": data}

        put(_HEAD.pack(MAGIC, VERSION))
        manifest = {
            "program": put(model.source.portable()),
            "language": "onnx" if isinstance(model.source, OnnxSource) else "stablehlo",
            "function": model.function,
            "buckets": dict(model.buckets),
            "origin": model.producer if model.format == "bundle" else model.format,
            "platforms": model.platforms,
            "names": model.names,
            "args": _plain(model.args),
            "kwargs": _plain(dict(model.kwargs)),
            "result": _plain(model.result),
            "gathers_inputs": model.gathers_inputs,
            "device_count": model.device_count,
            "bound": names,
            "weights": {str(at): put_tensor(tensor) for at, tensor in tensors.items()},
            "constants": {str(at): put_tensor(tensor) for at, tensor in constants.items()},
            "executables": {key: put(code) for key, code in model.native.items()},
        }
        _, size = put(json.dumps(manifest).encode())
        put(size.to_bytes(8, "little"))
        file.write(checksum.digest())


def read(path: Path, request: Request) -> ModelFile:
    end = path.stat().st_size - _TAIL.size
    with path.open("rb") as file:
        if end < _HEAD.size:
            raise LoadError("it is a truncated bundle")
        if (version := _HEAD.unpack(file.read(_HEAD.size))[1]) not in range(1, VERSION + 1):
            raise LoadError(
                f"it is a bundle of version {version}, and this pjrtctx reads those up to "
                f"{VERSION}; upgrade pjrtctx"
            )
        file.seek(end)
        size, expected = _TAIL.unpack(file.read())
        if size > min(end, MAX_JSON_BYTES) or _checksum(file, end + 8) != expected:
            raise LoadError("it is a truncated or damaged bundle: its checksum does not match")

        def span(where: Any) -> tuple[int, int]:
            start, length = where
            if not (type(start) is type(length) is int and 0 <= start <= start + length <= end):
                raise ValueError("a section lies outside the file")
            return start, length

        def section(where: Any) -> bytes:
            start, length = span(where)
            file.seek(start)
            return file.read(length)

        def tensor(entry: Any) -> Tensor:
            (start, length), shape = span(entry["data"]), _shape(entry["shape"], int)
            found = in_file(path, start, shape, _DTYPES[entry["dtype"]])
            if found.nbytes != length:
                raise ValueError("a tensor does not have its size")
            return found

        try:
            manifest = json.loads(section([end - size, size]))
            if version == 1:
                _migrate(manifest)
            return _interpret(manifest, section, tensor, request)
        except Error:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise LoadError(f"the bundle's manifest is invalid: {error!r}") from None


def _migrate(manifest: Any) -> None:
    """Version 1 kept constants by name, and listed them as an argument called "constants"."""
    manifest |= {"language": "stablehlo", "function": "main", "buckets": {}}
    if named := manifest["constants"]:
        del manifest["names"][index := manifest["names"].index("constants")]
        listed = manifest["args"]["tuple"].pop(index)["dict"]
        manifest["constants"] = {leaf["position"]: named[name] for name, leaf in listed.items()}


def _interpret(
    manifest: Any,
    section: Callable[[Any], bytes],
    tensor: Callable[[Any], Tensor],
    request: Request,
) -> ModelFile:
    program = section(manifest["program"])
    constants = {int(at): tensor(entry) for at, entry in manifest["constants"].items()}
    weights = {int(at): tensor(entry) for at, entry in manifest["weights"].items()}
    common: dict[str, Any] = {
        "format": "bundle",
        "producer": str(manifest["origin"]),
        "native": {key: section(where) for key, where in manifest["executables"].items()},
        "bound": (tuple(manifest["bound"]), weights),
        "buckets": {name: _shape(sizes, int) for name, sizes in manifest["buckets"].items()},
    }
    if manifest["language"] == "onnx":  # whose graph has the signature
        tensors = [constants[at] for at in sorted(constants)]
        return replace(onnx.interpret(program, tensors), **common)
    args, names = tuple(_tree(manifest["args"])), tuple(map(str, manifest["names"]))
    if len(args) != len(names):
        raise ValueError("the arguments do not have a name each")
    if request.trusts and "device_count" in manifest:
        (common["device_count"],) = _shape([manifest["device_count"]], int)
    return stablehlo.wrapped(
        program,
        tuple(map(str, manifest["platforms"])),
        request,
        function=str(manifest["function"]),
        args=args,
        kwargs={**_tree(manifest["kwargs"])},
        result=_tree(manifest["result"]),
        names=names,
        constants=constants,
        gathers_inputs=bool(manifest["gathers_inputs"]),
        **common,
    )


def _checksum(file: BinaryIO, size: int) -> bytes:
    checksum = hashlib.sha256()
    for start in range(file.seek(0), size, CHUNK_BYTES):
        checksum.update(file.read(min(CHUNK_BYTES, size - start)))
    return checksum.digest()


def _plain(tree: Tree) -> Any:
    if isinstance(tree, Leaf):
        return {"dtype": tree.dtype.name, "shape": tree.shape, "position": tree.position}
    if isinstance(tree, dict):
        return {"dict": {key: _plain(child) for key, child in tree.items()}}
    return None if tree is None else {type(tree).__name__: list(map(_plain, tree))}


def _tree(node: Any, depth: int = 0) -> Tree:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    match node:
        case None:
            return None
        case {"dict": children}:
            return {key: _tree(child, depth + 1) for key, child in children.items()}
        case {"list": children}:
            return [_tree(child, depth + 1) for child in children]
        case {"tuple": children}:
            return tuple(_tree(child, depth + 1) for child in children)
        case {"dtype": dtype, "shape": shape, "position": int() | None as position}:
            return Leaf(_shape(shape, int, str), _DTYPES[dtype], position)
    raise ValueError("a node is of no known kind")


def _shape(sizes: Any, *kinds: type) -> tuple[Any, ...]:
    if not all(type(size) in kinds and (isinstance(size, str) or size >= 0) for size in sizes):
        raise ValueError(f"{sizes!r:.60} is not a shape")
    return tuple(sizes)
