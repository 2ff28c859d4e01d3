"""Rules for the operations that work on each element alone, or only move elements."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.mlir import ir
from pjrtctx._graph.stablehlo.padded import Padded
from pjrtctx._graph.stablehlo.site import Site, require_exact, rule
from pjrtctx._graph.traced import movement
from pjrtctx._graph.traced.arrays import meet, padded, ranged
from pjrtctx._graph.varying import sizes
from pjrtctx._graph.varying.sizes import Dim

_ELEMENTWISE = """
    abs add and atan2 cbrt ceil clamp compare complex convert cosine count_leading_zeros divide exp2
    exponential exponential_minus_one floor fma imag is_finite log log2 log_plus_one logistic
    maximum minimum multiply negate not or popcnt power real reduce_precision remainder
    round_nearest_afz round_nearest_even rsqrt select shift_left shift_right_arithmetic
    shift_right_logical sign sine sqrt subtract tan tanh xor
    @mhlo.erf @mhlo.tan @Sharding @annotate_device_placement sdy.sharding_constraint
"""
_OF_CHLO = """
    acos acosh asin asinh atan atanh bessel_i1e conj cosh digamma erf erf_inv erfc is_inf is_neg_inf
    is_pos_inf lgamma mulhi next_after polygamma sinh square tan zeta
"""


@rule(*_ELEMENTWISE.split(), *(f"chlo.{name}" for name in _OF_CHLO.split()))
def elementwise(site: Site, *operands: Padded) -> Sequence[Padded]:
    fitted, axes = site.aligned(operands)
    return site.rebuilt(fitted, axes)


@rule("optimization_barrier")
def barrier(site: Site, *operands: Padded) -> Sequence[Padded]:
    return site.rebuilt(operands, *(x.axes for x in operands))


@rule("bitcast_convert")
def bitcast(site: Site, x: Padded) -> Sequence[Padded]:
    """A wider type takes up the last axis, and a narrower one adds an axis."""
    declared = site.op.result.type.shape
    return site.rebuilt(
        [x], [*x.axes, *((n, n) for n in declared[len(x.shape) :])][: len(declared)]
    )


@rule("batch_norm_inference")
def batch_norm(site: Site, x: Padded, *statistics: Padded) -> Sequence[Padded]:
    require_exact(x.shape[site.op.attributes["feature_index"].value], *statistics[0].shape)
    return site.rebuilt([x, *statistics], x.axes)


@rule("get_dimension_size")
def dimension_size(site: Site, x: Padded) -> Padded:
    size: Padded = site.traced(_as_array, x.shape[site.op.attributes["dimension"].value])
    return size


def _as_array(size: Dim) -> Any:
    return jnp.asarray(size.value if sizes.varies(size) else size, np.int32)


def _room(shape: Sequence[Dim]) -> list[tuple[Dim, int]]:
    return [(size, sizes.bound(size)) for size in shape]


@rule("iota", "dynamic_iota")
def iota(site: Site, *shape: Padded) -> Padded:
    """Our kernels take a comparison with an iota of uint32 for a mask, so a model gets none."""
    axes, declared = _room(site.numbers(0) if shape else site.op.result.type.shape), site.op.result
    extents, element = [n for _, n in axes], str(declared.type.element_type)
    axis = site.op.attributes["iota_dimension"].value
    counted = arrays.cast(arrays.iota(extents, axis, element.replace("ui32", "i32")), element)
    return Padded(counted, tuple(size for size, _ in axes))


@rule("broadcast_in_dim", "dynamic_broadcast_in_dim")
def broadcast(site: Site, x: Padded, *shape: Padded) -> Padded:
    axes, kept = _room(site.numbers(1) if shape else site.op.result.type.shape), []
    for own, at in zip(x.axes, places := site.listed("broadcast_dimensions"), strict=True):
        if sizes.is_same(own[0], 1) or own[0] != axes[at][0]:
            sizes.require(own[0] == 1)
            kept.append((1, 1))
        else:
            axes[at] = meet(own, axes[at])
            kept.append(axes[at])
    spread = arrays.broadcast(site.fitted(x, kept).value, places, [n for _, n in axes])
    return Padded(spread, tuple(size for size, _ in axes))


@rule("transpose")
def transpose(site: Site, x: Padded) -> Sequence[Padded]:
    return site.rebuilt([x], [x.axes[axis] for axis in site.listed("permutation")])


@rule("reshape", "dynamic_reshape")
def reshape(site: Site, x: Padded, *shape: Padded) -> Any:
    return site.traced(movement.reshape, x, site.numbers(1) if shape else site.op.result.type.shape)


@rule("reverse")
def reverse(site: Site, x: Padded) -> Any:
    return site.traced(movement.flip, x, axes) if (axes := site.listed("dimensions")) else x


@rule("concatenate")
def concatenate(site: Site, *parts: Padded) -> Any:
    return site.traced(movement.concatenate, parts, site.op.attributes["dimension"].value)


@rule("slice")
def slice_(site: Site, x: Padded) -> Any:
    return site.traced(section, x, *map(site.listed, ("start_indices", "limit_indices", "strides")))


def section(x: Any, starts: Sequence[Dim], ends: Sequence[Dim], steps: Sequence[int]) -> Any:
    for axis, (start, end, step) in enumerate(zip(starts, ends, steps, strict=True)):
        sizes.require(0 <= start <= end <= x.shape[axis])
        if step > 1 or not sizes.is_same(end - start, x.shape[axis]):
            x = movement.window(x, axis, start, (end - start + step - 1) // step, int(step))
    return x


@rule("pad", "dynamic_pad")
def pad(site: Site, x: Padded, fill: Padded, *amounts: Padded) -> Any:
    names = "edge_padding_low", "edge_padding_high", "interior_padding"
    low, high, interior = map(site.numbers, (2, 3, 4)) if amounts else map(site.listed, names)
    require_exact(*interior)
    return site.traced(_spaced_and_padded, x, fill, low, high, interior)


def _spaced_and_padded(
    x: Any, fill: Any, low: Sequence[Dim], high: Sequence[Dim], interior: Sequence[int]
) -> Any:
    if any(interior):
        pairs = zip(x.shape, interior, strict=True)
        shape = [n + sizes.maximum(n - 1, 0) * gap if gap else n for n, gap in pairs]
        x = ranged(lax.pad(padded(x), fill, [(0, 0, gap) for gap in interior]), shape)
    return movement.pad(x, list(zip(low, high, strict=True)), constant_values=fill)


def mixed_axes(op: mlir.Operation) -> list[int]:
    """Returns the axes, counted from the end, along which `on_each_item` needs exact sizes."""
    if op.name == "stablehlo.custom_call":
        settings = ir.DictAttr(op.attributes["mhlo.backend_config"])
        return [settings["reduction_dim"].value - op.operands[0].type.rank]
    return list(range(-len(arrays.listed(op, "fft_length", [0, 0])), 0))


@rule("fft", "cholesky", "triangular_solve", "@ApproxTopK")
def on_each_item(site: Site, *operands: Padded) -> Sequence[Padded]:
    """These mix elements along some axes, and treat all the others as a batch."""
    given, rank = [x for x in operands if x.shape], len(operands[0].shape)
    mixed = [rank + axis for axis in mixed_axes(site.op)]
    require_exact(*(x.shape[axis] for x in given for axis in mixed))
    batch = {at: meet(*(x.axes[at] for x in given)) for at in range(rank) if at not in mixed}

    def batched(axes: Sequence[tuple[Dim, int]]) -> list[tuple[Dim, int]]:
        return [batch.get(at, own) for at, own in enumerate(axes)]

    # Where the module leaves a result's size open, it is that of the last array.
    results = [
        [(n, n) if n >= 0 else last for n, last in zip(y.type.shape, given[-1].axes, strict=True)]
        for y in site.op.results
    ]
    fitted = [site.fitted(x, batched(x.axes)) for x in operands]
    return site.rebuilt(fitted, *map(batched, results))
