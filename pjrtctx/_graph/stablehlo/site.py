"""What a rule can ask of the operation that it rewrites, and the table of rules."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax.numpy as jnp

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.mlir import Module, Operation, ir
from pjrtctx._compiler.spec import CompileSpec
from pjrtctx._graph.stablehlo.known import Known
from pjrtctx._graph.stablehlo.padded import Axes, Padded, Tracer
from pjrtctx._graph.traced import arrays as traced
from pjrtctx._graph.varying import sizes
from pjrtctx._graph.varying.ledger import NeedsExact
from pjrtctx._graph.varying.sizes import Dim

Rule = Callable[..., Padded | Sequence[Padded]]  # which takes a Site, and a Padded for each operand
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[R], R]:
    """Lists a rule. A name is StableHLO's unless it has a dialect, and "@" marks a custom call."""

    def register(function: R) -> R:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def name_of(op: Operation) -> str:
    if op.name == "stablehlo.custom_call":
        return f"@{mlir.target(op)}"
    return str(op.name).removeprefix("stablehlo.")


def require_exact(*numbers: Dim) -> None:
    if sizes.varies(*numbers):
        raise NeedsExact(sizes.sources(numbers))


@dataclass
class Site:
    op: Operation
    module: Module
    spec: CompileSpec
    traced: Tracer
    known: Known

    def numbers(self, position: int) -> list[Dim]:
        """Returns the elements of an operand that decides a shape."""
        return list(self.known(self.op.operands[position]).ravel().tolist())

    def listed(self, name: str, default: Sequence[int] = ()) -> list[int]:
        return arrays.listed(self.op, name, default)

    def fitted(self, x: Padded, axes: Axes) -> Padded:
        """Returns the array with these extents, and takes its word for the sizes."""
        extents = [extent for _, extent in axes]
        if x.extents != extents:
            x = self.traced(traced.fitted, Padded.whole(x.value), extents)
        return Padded(x.value, tuple(size for size, _ in axes))

    def filled(self, x: Padded, fill: Any, axes: Iterable[int], announces: bool = False) -> Padded:
        """Does what `filled` or `announced` does. `fill` is a number or a scalar's Padded."""
        axes = [axis for axis in axes if sizes.varies(x.shape[axis])]
        if not axes and not (announces and x.varies):
            return x
        masked = self.traced(traced.announced if announces else traced.filled, x, fill, axes)
        return Padded(masked.value, x.shape)

    def rebuilt(
        self, operands: Sequence[Padded], *results: Axes, name: str = "", **changed: Any
    ) -> list[Padded]:
        """Makes the operation again, on other operands, with results that have these axes.

        It may get another name and other attributes. One that is given as None is left out.
        """
        op, like = self.op, [*self.op.results, *(x.value for x in operands[len(self.op.results) :])]
        types = [
            arrays.shaped(old, [n for _, n in axes]) if axes else old.type
            for old, axes in zip(like, results, strict=False)
        ]
        attributes = {n: x for n, x in (mlir.attributes(op) | changed).items() if x is not None}
        values, name = [each.value for each in operands], name and f"stablehlo.{name}"
        new = ir.Operation.create(
            name or op.name, types, values, attributes, regions=len(op.regions)
        )
        for index, region in enumerate(new.regions):
            mlir.body(op, index).append_to(region)
        pairs = zip(new.results, results, strict=True)
        return [Padded(value, tuple(size for size, _ in axes)) for value, axes in pairs]

    def aligned(self, operands: Sequence[Padded]) -> tuple[list[Padded], Axes]:
        """Gives arrays of one shape the same extents. A scalar among them stays as it is."""
        columns = zip(*(x.axes for x in operands if x.shape), strict=True)
        axes = [traced.meet(*column) for column in columns]
        return [self.fitted(x, axes) if x.shape else x for x in operands], axes


def is_real(x: Any, axes: Iterable[int]) -> Any:
    """Returns where an array is not padding along these axes, in a form that no kernel reads."""
    everywhere = jnp.ones(traced.padded(x).shape, bool)
    return traced.filled(traced.Ranged(everywhere, x.shape), False, axes)


def identity(reducer: Operation, region: int = 0) -> int | None:
    """Returns what changes no sum or product, if a region or a function is just one of those."""
    block = mlir.body(reducer, region)
    first, *rest = mlir.operations(block)
    is_plain = len(rest) == 1 and set(first.operands) == set(block.arguments)
    if not is_plain or list(rest[0].operands) != list(first.results):
        return None
    return {"add": 0, "xor": 0, "multiply": 1}.get(name_of(first))
