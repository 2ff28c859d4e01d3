"""Runs the steps that prepare a program's weights."""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from pjrtctx._compiler.spec import Preparation
from pjrtctx._drivers._native import release_free_memory
from pjrtctx._drivers.buffer import Buffer
from pjrtctx._drivers.interface import Client, Launcher, Program
from pjrtctx._errors import ArgumentError
from pjrtctx._progress import progress
from pjrtctx._runtime.sharded import Placement


class Weights(Protocol):
    """A model's weights, by their position among the program's inputs."""

    def nbytes(self, position: int) -> int: ...

    def fetch(self, position: int) -> Buffer:
        """On the device. It is freed when the caller drops it, unless it is shared."""

    def split(self, position: int, placement: Placement) -> Buffer:
        """Each device gets only its own part."""


class Compiled(NamedTuple):
    program: Program
    digest: str  # the same for programs that compute the same


# What a step made of shared weights, so that every model and specialisation uses one copy.
_prepared: weakref.WeakValueDictionary[object, Buffer] = weakref.WeakValueDictionary()


def prepare(
    plan: Preparation,
    programs: Sequence[Compiled],
    weights: Weights,
    splits: Sequence[Placement],
    client: Client,
) -> list[Buffer]:
    """A buffer for each slot. For several devices, `splits` says where each goes."""
    release_free_memory()
    launchers = [
        each.program.launcher(signature, {})
        for each, signature in zip(programs, plan.signatures, strict=True)
    ]
    direct = {slot.at for slot in plan.slots if slot.step is None}
    every = direct.union(*(step.sources for step in plan.steps))
    kept: dict[int, Buffer] = {}
    with progress("Loading weights", sum(map(weights.nbytes, every))) as advance:

        def fetch(position: int) -> Buffer:
            if (buffer := kept.get(position)) is None:
                buffer = weights.fetch(position)
                advance(weights.nbytes(position))
            if position in direct:
                kept[position] = buffer
            return buffer

        # A step holds its weights twice, so the largest go while little else is loaded.
        results = {}
        for index, (number, sources) in sorted(
            enumerate(plan.steps), key=lambda each: -sum(map(weights.nbytes, each[1].sources))
        ):
            count = len(plan.signatures[number].outputs)
            results[index] = _run(launchers[number], programs[number].digest, count, sources, fetch)
        release_free_memory()
        if splits:
            return [
                weights.split(at, way)
                if step is None
                else way.convert(client, results[step][at], "a weight")
                for (step, at, _), way in zip(plan.slots, splits, strict=True)
            ]
        return [fetch(at) if step is None else results[step][at] for step, at, _ in plan.slots]


def _run(
    launcher: Launcher,
    digest: str,
    count: int,
    sources: Sequence[int],
    fetch: Callable[[int], Buffer],
) -> list[Buffer]:
    buffers = tuple(map(fetch, sources))
    keys = [(digest, index, *map(weakref.ref, buffers)) for index in range(count)]
    known = [buffer for buffer in map(_prepared.get, keys) if buffer is not None]
    if len(known) == count:
        return known
    if (results := launcher.start(buffers)) is None:
        raise ArgumentError("a weight was deleted or donated while the model was loading")
    _prepared.update(zip(keys, [result.wait() for result in results], strict=True))
    return list(results)
