"""Rules for the exporter's assertions, for callbacks, and for custom calls of fixed sizes."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.mlir import ir
from pjrtctx._compiler.sites import PADDED
from pjrtctx._graph.stablehlo.padded import Padded
from pjrtctx._graph.stablehlo.site import Site, require_exact, rule
from pjrtctx._graph.varying import sizes
from pjrtctx._graph.varying.sizes import Dim

_SHAPES = "indices_of_shape_operands"


@rule("@shape_assertion")
def assertion(site: Site, *_: Padded) -> Sequence[Padded]:
    """It becomes a guard. A call that breaks it is compiled exactly, which explains the fault."""
    sizes.require(site.numbers(0)[0])
    return []


def custom_call(site: Site, *operands: Padded) -> Sequence[Padded]:
    """The last operands give the shape of each result, if the module leaves any open."""
    op, places = site.op, site.listed(_SHAPES)
    shapes = list(map(site.numbers, places)) or [list(Padded.whole(y).shape) for y in op.results]
    given = [x for at, x in enumerate(operands) if at not in places]
    sizes.require(all(at >= len(given) for at in places) and all(n >= 0 for y in shapes for n in y))
    every = [*(n for x in given for n in x.shape), *(n for shape in shapes for n in shape)]
    changed: dict[str, Any] = {_SHAPES: None}
    if mlir.target(op) in site.spec.callbacks and sizes.varies(*every):
        given.append(site.traced(_vector, every))
        changed |= {PADDED: ir.UnitAttr.get(), "operand_layouts": None, "result_layouts": None}
    else:
        require_exact(*every)
        if layouts := mlir.attribute(op, "operand_layouts"):
            changed["operand_layouts"] = ir.ArrayAttr.get(list(layouts)[: len(given)])
    return site.rebuilt(given, *([(n, sizes.bound(n)) for n in y] for y in shapes), **changed)


def _vector(numbers: Sequence[Dim]) -> Any:
    return jnp.stack(list(map(sizes.value, numbers)))
