"""Compiled programs as bytes: a line of JSON, then each program's native code."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

from pjrtctx import _records as records
from pjrtctx._compiler.spec import ProgramInfo
from pjrtctx._runtime.cache import digest
from pjrtctx._runtime.preparation import Compiled


class _Header(NamedTuple):
    info: ProgramInfo
    digests: tuple[str, ...]
    sizes: tuple[int, ...]


def pack(info: ProgramInfo, programs: Sequence[Compiled]) -> list[bytes]:
    codes = [each.program.serialize() for each in programs]
    header = _Header(info, tuple(each.digest for each in programs), tuple(map(len, codes)))
    return [records.encode(header).encode(), b"\n", *codes]


def unpack(packed: bytes) -> tuple[ProgramInfo, list[tuple[str, bytes]]]:
    """The info, and each program's digest and code."""
    start = packed.index(b"\n") + 1
    info, digests, sizes = records.decode(_Header, packed[:start])
    codes = (packed[a:b] for a, b in pairwise(accumulate(sizes, initial=start)))
    return info, list(zip(digests, codes, strict=True))


def build_of(library: Path) -> str:
    """Tells builds apart without reading all of one. The linker's build id is near the start."""
    with suppress(OSError), library.open("rb") as file:
        return f"{library.stat().st_size} {digest(file.read(2**20)).hex()}"
    return library.name


@cache
def own_build() -> str:
    """Native code calls our handlers, and its header is ours to change."""
    files = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return digest(*(file.read_bytes() for file in files)).hex()
