"""Rules for the operations that combine or order the elements along whole axes."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pjrtctx._compiler.ir import arrays, matmuls, mlir
from pjrtctx._compiler.ir.mlir import ir
from pjrtctx._graph.interpreted.jnp import lowest
from pjrtctx._graph.stablehlo.padded import Padded
from pjrtctx._graph.stablehlo.site import Site, identity, is_real, rule
from pjrtctx._graph.traced import lax, movement
from pjrtctx._graph.traced.arrays import meet, padded, ranged
from pjrtctx._graph.varying import sizes
from pjrtctx._graph.varying.sizes import Dim


@rule("reduce")
def reduce(site: Site, *operands: Padded) -> Sequence[Padded]:
    """StableHLO may combine the start any number of times, so that is what the padding holds."""
    count, reduced = len(operands) // 2, site.listed("dimensions")
    (xs, axes), starts = site.aligned(operands[:count]), operands[count:]
    fills = starts if (neutral := identity(site.op)) is None else [neutral]
    is_by_row = reduced == [len(axes) - 1] and not sizes.varies(axes[-1][0])  # as a layer norm is
    xs = [site.filled(x, fill, reduced, is_by_row) for x, fill in zip(xs, fills, strict=True)]
    kept = [axis for at, axis in enumerate(axes) if at not in reduced]
    return site.rebuilt([*xs, *starts], *[kept] * count)


@rule("dot", "dot_general")
def product(site: Site, a: Padded, b: Padded) -> Sequence[Padded]:
    """Both operands are masked, because zero times NaN is NaN."""
    (left, right), first, second = matmuls.sides(site.op), a.axes, b.axes
    for own, other in zip(
        left.batch + left.contracted, right.batch + right.contracted, strict=True
    ):
        first[own] = second[other] = meet(first[own], second[other])
    x = site.filled(site.fitted(a, first), 0, left.contracted, announces=True)
    y = site.filled(site.fitted(b, second), 0, right.contracted, announces=not a.varies)
    axes = [*(first[at] for at in left.batch + left.free), *(second[at] for at in right.free)]
    return site.rebuilt([x, y], axes)


@rule("sort")
def sort(site: Site, *operands: Padded) -> Sequence[Padded]:
    xs, axes = site.aligned(operands)
    axis = getattr(mlir.attribute(site.op, "dimension"), "value", -1)
    if sizes.varies(axes[axis][0]):
        xs.append(site.traced(is_real, xs[0], [axis]))
        _order_padding_last(mlir.body(site.op))
    return site.rebuilt(xs, *[axes] * len(xs))[: len(operands)]


def _order_padding_last(block: Any) -> None:
    """Gives a comparator one more pair of arguments, which say whether each element is real."""
    (is_less,) = mlir.terminator(block).operands
    first, second = (block.add_argument(is_less.type, ir.Location.unknown()) for _ in range(2))
    with ir.InsertionPoint.at_block_terminator(block):
        is_less = mlir.elementwise("and", first, arrays.select(second, is_less, first))
    mlir.set_returned(block, [is_less])


@rule("chlo.top_k", "@mhlo.topk", "@stablehlo.dynamic_top_k")
def top_k(site: Site, x: Padded, *count: Padded) -> Any:
    (k,) = site.numbers(1) if count else site.op.results[0].type.shape[-1:]
    return site.traced(_largest, x, k)


def _largest(x: Any, k: Dim) -> tuple[Any, Any]:
    keys = padded(x)
    if sizes.varies(x.shape[-1]) and jnp.issubdtype(x.dtype, jnp.floating):
        # A NaN with a sign comes after every number, and would come after the padding too.
        keys = jnp.where(jnp.isnan(keys) & jnp.signbit(keys), -np.inf, keys)
    places = lax.top_k(ranged(keys, x.shape), k, lowest(x.dtype))
    return movement.take_along_axis(x, places, -1), places
