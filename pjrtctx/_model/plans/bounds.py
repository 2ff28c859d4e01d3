"""Decides which of a call's sizes a new program lets vary, and up to what bounds."""

import bisect
import math
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from pjrtctx._graph.planning.request import EXACT, Operand, Request

MAX_RANGED = 2**30
MAX_PADDING = (
    64  # times the room that a call needs, when bounds are carried over from earlier calls
)
CAPACITIES = 256, 1024  # rows of a cache, after which it doubles
SMALL_CACHES = 2**24  # elements in all, up to which they skip the first capacity and its program
LEAP, MOST_LEAPT = 4, 256  # times an outgrown bound, and up to what size, for a call that waits


class Room(Enum):
    TIGHT = auto()  # for the call alone
    SHARED = auto()  # for earlier calls too, so that few programs are needed
    AMPLE = auto()  # and for later ones, since each further program would stall a call


class Axis(NamedTuple):
    """What the graph says of one of a call's sizes."""

    name: str | None = None  # if it is symbolic
    row: int = 0  # the elements in one of the rows that are appended along it, if any are
    is_pinned: bool = False  # whether an operator has turned out to need its exact size
    is_tokens: bool = False  # whether it is the last axis of whole numbers for each item of a batch

    @property
    def is_cache(self) -> bool:
        return self.row > 0


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def rounded(size: int) -> int:
    """Small sizes go up to a power of two, and larger ones also to halfway between those."""
    power = _power_of_two(size)
    return power * 3 // 4 if power > 256 and size <= power * 3 // 4 else power


def capacity(size: int, row: int) -> int:
    least, usual = CAPACITIES
    return (
        least if size <= least and row * usual > SMALL_CACHES else max(_power_of_two(size), usual)
    )


def exact(operands: tuple[Operand, ...], sizes: tuple[int, ...]) -> Request:
    return Request(operands, sizes, (EXACT,) * len(sizes), sizes)


def chosen(
    call: Request,
    axes: Sequence[Axis],
    earlier: Sequence[Request],
    stated: Mapping[str, Sequence[int]],
    room: Room = Room.SHARED,
) -> Request:
    """Returns a request for the call, in which the sizes vary that have differed in earlier ones.

    After the lengths 200 and 17, a call with 70 gets the tight bound 128 and the shared bound 256.
    A call with 9 that has outgrown the bound 8 gets the shared bound 16 and the ample bound 32.
    """
    sizes, decodes = call.sizes, any(axis.is_cache for axis in axes)
    histories = list(zip(sizes, *(each.sizes for each in earlier), strict=True))
    foreseen = _of_decoder(sizes, axes) if decodes else {}
    for at, (size, axis) in enumerate(zip(sizes, axes, strict=True)):
        if (listed := stated.get(axis.name or "")) and size <= listed[-1]:
            foreseen[at] = listed[bisect.bisect_left(listed, size)]
    own, shared = {}, {}
    for at, (size, history) in enumerate(zip(sizes, histories, strict=True)):
        if not 0 < size <= MAX_RANGED or foreseen.get(at) == 1 or axes[at].is_pinned:
            continue
        if at in foreseen:
            own[at] = shared[at] = foreseen[at]
        elif len(set(history)) > 1 and not (decodes and size == 1):
            own[at] = rounded(size)
            last = max((e.bounds[at] for e in earlier if e.groups[at] != EXACT), default=0)
            leap = min(LEAP * last, MOST_LEAPT) if room is Room.AMPLE and size > last else 0
            shared[at] = max(_power_of_two(min(max(history), MAX_RANGED)), last, leap)
    firsts: dict[object, int] = {}
    groups = tuple(
        firsts.setdefault((histories[at], own[at], shared[at], axes[at].is_cache), at)
        if at in own
        else EXACT
        for at in range(len(sizes))
    )
    is_wasteful = math.prod(shared[at] / own[at] for at in firsts.values()) > MAX_PADDING
    bounds = own if room is Room.TIGHT or is_wasteful else shared
    return Request(
        call.operands, sizes, groups, tuple(bounds.get(*each) for each in enumerate(sizes))
    )


def _of_decoder(sizes: Sequence[int], axes: Sequence[Axis]) -> dict[int, int]:
    """A decoder's sizes change with its very next call, so they vary from the start."""
    past = max(size for size, axis in zip(sizes, axes, strict=True) if axis.is_cache)
    tokens = {at: sizes[at] for at, axis in enumerate(axes) if axis.is_tokens}
    new = min(tokens.values(), default=1)
    room = capacity(past + (rounded(new) if past else new), sum(axis.row for axis in axes))
    bounds = {at: room for at, axis in enumerate(axes) if axis.is_cache and axis.name}
    bounds |= {at: room for at, size in tokens.items() if size == past + new > 1}
    return bounds | {at: rounded(new) for at, size in tokens.items() if past and size == new}
