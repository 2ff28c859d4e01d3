"""Safetensors files, sharded checkpoints with an index, and folders that hold either."""

import json
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from pjrtctx._files.hub import WEIGHTS
from pjrtctx._files.paths import foreign, inside, read_head, read_json, reading
from pjrtctx._types.dtypes import Array
from pjrtctx._types.errors import ArgumentError, LoadError
from pjrtctx._weights.tensor import Checkpoint, Tensor, in_file

_DTYPES = {
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
}


def recognizes(head: bytes) -> bool:
    return head[8:9] == b"{" and head[5:8] == b"\0\0\0"  # a header's length, then the header


def recognizes_index(head: bytes) -> bool:
    return bool(re.match(rb"(\xef\xbb\xbf)?\s*\{\s*\"", head))


def open_folder(folder: Path) -> Checkpoint:
    found = next(filter(None, (sorted(folder.glob(pattern)) for pattern in WEIGHTS)), [])
    if len(found) > 1:
        raise LoadError(f"it has no index, so name one of {', '.join(f.name for f in found[:5])}")
    if not found:
        raise LoadError("it has no safetensors file. PyTorch's own are pickles, and never loaded")
    with reading(found[0]) as path:
        return open_index(path) if path.suffix == ".json" else open_file(path)


def open_index(path: Path) -> Checkpoint:
    index = read_json(path)
    shard_of = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shard_of, dict) or not all(isinstance(s, str) for s in shard_of.values()):
        raise LoadError("it is JSON, but no index of a checkpoint: it needs a weight_map")
    shards = {}
    for shard in dict.fromkeys(shard_of.values()):
        with reading(inside(path.parent, shard)) as file:
            shards[shard] = open_file(file)
    for name, shard in shard_of.items():
        if name not in shards[shard]:
            raise LoadError(f"it puts {name!r} in {shard!r}, which does not have it")
    return {name: shards[shard][name] for name, shard in shard_of.items()}


def open_file(path: Path) -> Checkpoint:
    import safetensors

    if not recognizes(head := read_head(path)):
        raise LoadError(f"it is {foreign(head)}")
    try:
        # The library checks the file. We read the tensors, as it has no float8 for NumPy.
        safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise LoadError(f"it is a truncated or damaged safetensors file: {error}") from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    return {name: partial(_describe, path, start, name, entry) for name, entry in header.items()}


def write(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    from safetensors.numpy import save

    for name, array in arrays.items():
        if array.dtype.name not in _DTYPES.values() or name == "__metadata__":
            raise ArgumentError(
                f"safetensors cannot hold the {array.dtype} array {name!r}; use npz"
            )
    file.write(save({name: np.asarray(array, order="C") for name, array in arrays.items()}))


def _describe(path: Path, start: int, name: str, entry: dict[str, Any]) -> Tensor:
    if entry["dtype"] not in _DTYPES:
        raise LoadError(f"{name!r} in {path} has the unsupported dtype {entry['dtype']}")

    offset = start + entry["data_offsets"][0]
    return in_file(path, offset, tuple(entry["shape"]), np.dtype(_DTYPES[entry["dtype"]]))
