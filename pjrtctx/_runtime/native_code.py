"""A compiled model, and its form as bytes: a line of JSON, and then the pieces that it lists."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from pjrtctx._compiler.spec import ProgramInfo
from pjrtctx._drivers.interface import Program
from pjrtctx._kernels.native import MEMBERS
from pjrtctx._process import records
from pjrtctx._runtime.cache import digest, own_source


class WeightProgram(NamedTuple):
    """A program that prepares a weight. It is compiled only if the store lacks its result."""

    digest: str  # of its code and options
    load: Callable[[], Program]


class Compiled(NamedTuple):
    info: ProgramInfo
    program: Program
    weight_programs: Sequence[WeightProgram]
    constants: Sequence[bytes]


class Stored(NamedTuple):
    """What the cache and bundles hold of a compiled program."""

    info: ProgramInfo
    native: bytes
    weight_programs: Sequence[bytes]  # as StableHLO
    constants: Sequence[bytes]
    native_weight_programs: Sequence[bytes] = ()  # only in a bundle


class _Header(NamedTuple):
    info: ProgramInfo
    sizes: tuple[tuple[int, ...], ...]  # of the pieces of each other field


def pack(stored: Stored) -> list[bytes]:
    groups = [[stored.native], *stored[2:]]
    header = _Header(stored.info, tuple(tuple(map(len, group)) for group in groups))
    return [records.encode(header).encode(), b"\n", *(each for group in groups for each in group)]


def unpack(packed: bytes) -> Stored:
    start = packed.index(b"\n") + 1
    info, sizes = records.decode(_Header, packed[:start])
    ends = accumulate((size for group in sizes for size in group), initial=start)
    pieces = (packed[a:b] for a, b in pairwise(ends))
    (native,), *others = ([next(pieces) for _ in group] for group in sizes)
    return Stored(info, native, *others)


@cache
def own_build() -> str:
    """Identifies our own code, since native code calls our handlers and has a header of ours."""
    return digest(repr(MEMBERS).encode(), own_source()).hex()
