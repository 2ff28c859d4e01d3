"""How a compiled program wants its arrays split, read from XLA's own messages."""

import math
from enum import IntEnum

import numpy as np

from pjrtctx._drivers.protobuf import fields, integers
from pjrtctx._types.errors import CompileError
from pjrtctx._types.spec import Tiling


class _Field(IntEnum):
    """Of OpSharding."""

    KIND = 1
    TILES = 3
    DEVICES = 4
    ELEMENTS = 5
    LAST_KINDS = 8
    IOTA_SHAPE = 9
    IOTA_ORDER = 10


_REPLICATED, _TUPLE, _TILED = 0, 2, 3
_MODULE, _OUTPUT_SHARDING, _PARAMETER_SHARDINGS = 1, 12, 14


def of_module(module_with_config: bytes) -> tuple[list[bytes], list[bytes]]:
    """The OpShardings of an optimised module's inputs and outputs."""
    module = fields(fields(module_with_config)[_MODULE][0])
    return _flat(module[_PARAMETER_SHARDINGS]), _flat(module[_OUTPUT_SHARDING])


def _flat(shardings: list[bytes]) -> list[bytes]:
    found: list[bytes] = []
    for sharding in shardings:
        message = fields(sharding)
        found += message[_Field.ELEMENTS] if message[_Field.KIND] == [_TUPLE] else [sharding]
    return found


def tiling(sharding: bytes, rank: int, device_count: int) -> Tiling:
    message = fields(sharding)
    (kind,) = message[_Field.KIND] or [_REPLICATED]
    if kind == _REPLICATED:
        return Tiling((1,) * rank, (0,) * device_count)
    if kind != _TILED or any(integers(message[_Field.LAST_KINDS])):
        raise CompileError("an input or output is on one device only, or is left unreduced")
    tiles, devices = integers(message[_Field.TILES]), integers(message[_Field.DEVICES])
    if not devices:
        iota = np.arange(device_count).reshape(integers(message[_Field.IOTA_SHAPE]))
        devices = iota.transpose(integers(message[_Field.IOTA_ORDER])).ravel().tolist()
    copies = math.prod(tiles[rank:])
    return Tiling(tuple(tiles[:rank]), tuple((np.argsort(devices) // copies).tolist()))
