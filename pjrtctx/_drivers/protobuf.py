"""The wire format of protocol buffers, for the few small messages that XLA takes and gives."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any


def integer(field: int, value: int) -> bytes:
    return varint(field << 3) + varint(value % 2**64)


def nested(field: int, payload: bytes) -> bytes:
    return varint(field << 3 | 2) + varint(len(payload)) + payload


def varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def fields(message: bytes) -> defaultdict[int, list[Any]]:
    """Each field's values: an int for a varint, and otherwise bytes."""
    found, at = defaultdict[int, list[Any]](list), 0
    while at < len(message):
        tag, at = read_varint(message, at)
        if tag & 7 in (0, 2):
            number, at = read_varint(message, at)
        else:
            number = 8 if tag & 7 == 1 else 4
        found[tag >> 3].append(message[at : (at := at + number)] if tag & 7 else number)
    return found


def integers(values: Iterable[Any]) -> list[int]:
    """Those of a repeated field, packed or not."""
    found = []
    for value in values:
        packed, at = varint(value) if isinstance(value, int) else value, 0
        while at < len(packed):
            number, at = read_varint(packed, at)
            found.append(number)
    return found


def read_varint(data: Any, at: int) -> tuple[int, int]:
    """Returns the number at `at`, and where it ends."""
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
        if shift > 63:
            raise ValueError("a number has more than 64 bits")
    return value | data[at] << shift, at + 1
