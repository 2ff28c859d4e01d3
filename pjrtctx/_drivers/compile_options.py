"""XLA's CompileOptionsProto. It is written by hand so that a warm start needs no jaxlib."""

import struct
from collections.abc import Mapping, Sequence

from pjrtctx._drivers.protobuf import integer, nested, varint
from pjrtctx._types.options import XlaOverride


def encode(
    device_ids: Sequence[int],
    overrides: Mapping[str, XlaOverride],
    *,
    replicated: bool,
    shardy: bool,
) -> bytes:
    """Each device is a replica, or else a partition."""
    groups = [device_ids] if replicated else [[id] for id in device_ids]
    replicas, partitions = len(groups[0]), len(groups)
    listed = (nested(3, nested(1, b"".join(map(varint, group)))) for group in groups)
    build_options = (
        integer(1, -1)  # device_ordinal: unset
        + integer(4, replicas)  # a plugin aborts without these two
        + integer(5, partitions)
        + integer(6, partitions > 1)  # use_spmd_partitioning
        + nested(9, integer(1, replicas) + integer(2, partitions) + b"".join(listed))
        + integer(12, partitions > 1)  # allow_spmd_sharding_propagation_to_output
        + integer(19, shardy)  # use_shardy_partitioner
    )
    entries = (
        nested(7, nested(1, name.encode()) + nested(2, _override(value)))
        for name, value in sorted(overrides.items())
    )
    return nested(3, build_options) + b"".join(entries)


def _override(value: XlaOverride) -> bytes:
    if isinstance(value, str):
        return nested(1, value.encode())
    if isinstance(value, float):
        return varint(4 << 3 | 1) + struct.pack("<d", value)
    return integer(2 if isinstance(value, bool) else 3, value)
