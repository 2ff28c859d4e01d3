"""A compiled model, and its form as bytes: a line of JSON, then native code, then constants."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

from pjrtctx._compiler.spec import ProgramInfo
from pjrtctx._drivers.interface import Program
from pjrtctx._kernels.native import MEMBERS
from pjrtctx._process import records
from pjrtctx._runtime.cache import digest, own_files


class Compiled(NamedTuple):
    info: ProgramInfo
    programs: Sequence[Program]  # the model's, then those of its weight plan
    digests: tuple[str, ...]  # of each program's code and options
    constants: Sequence[bytes | memoryview]


class _Header(NamedTuple):
    info: ProgramInfo
    digests: tuple[str, ...]
    sizes: tuple[int, ...]


def pack(compiled: Compiled) -> list[bytes]:
    pieces = [*(each.serialize() for each in compiled.programs), *map(bytes, compiled.constants)]
    header = _Header(compiled.info, compiled.digests, tuple(map(len, pieces)))
    return [records.encode(header).encode(), b"\n", *pieces]


def unpack(packed: bytes) -> tuple[Compiled, list[bytes]]:
    """Returns the model without its programs, and the native code of each of them."""
    start = packed.index(b"\n") + 1
    info, digests, sizes = records.decode(_Header, packed[:start])
    pieces = [memoryview(packed)[a:b] for a, b in pairwise(accumulate(sizes, initial=start))]
    codes, constants = pieces[: len(digests)], pieces[len(digests) :]
    return Compiled(info, (), digests, constants), list(map(bytes, codes))


def build_of(library: Path) -> str:
    """Tells builds apart without reading all of one. The linker's build id is near the start."""
    with suppress(OSError), library.open("rb") as file:
        return f"{library.stat().st_size} {digest(file.read(2**20)).hex()}"
    return library.name


@cache
def own_build() -> str:
    """Identifies our own code, since native code calls our handlers and has a header of ours."""
    return digest(repr(MEMBERS).encode(), *(file.read_bytes() for file in own_files())).hex()
