"""Rewrites what an older plugin cannot read, and upstream cannot downgrade."""

import math
from collections.abc import Callable

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.mlir import Module, Value, elementwise, ir, stablehlo
from pjrtctx._compiler.legalize import replica_groups


def apply(module: Module, *, plugin_is_older: bool) -> None:
    replica_groups.expand(module)
    for op in mlir.walk(module, *_EXPANSIONS) if plugin_is_older else ():
        with ir.InsertionPoint(op):
            expansion, wide = _EXPANSIONS[op.name]
            result = expansion(*(_at_least(wide, operand) for operand in op.operands))
            mlir.replace(op, [mlir.convert(result, op.result.type)])


def _at_least(wide: str, x: Value) -> Value:
    element, wanted = x.type.element_type, ir.Type.parse(wide)
    is_narrower = isinstance(element, ir.FloatType) and element.width < wanted.width
    return mlir.convert(x, ir.RankedTensorType.get(x.type.shape, wanted)) if is_narrower else x


def _fma(a: Value, b: Value, c: Value) -> Value:
    """A narrower product is exact in float64. For float64 itself, XLA may fuse the two again."""
    return elementwise("add", elementwise("multiply", a, b), c)


def _exp2(x: Value) -> Value:
    return elementwise("power", _like(x, 2), x)  # exact for integers, unlike exp(x ln 2)


def _log2(x: Value) -> Value:
    near = elementwise("divide", elementwise("log", x), _like(x, math.log(2)))
    if isinstance(x.type.element_type, ir.ComplexType):
        return near
    whole = elementwise("round_nearest_even", near)
    is_power = mlir.compare("EQ", _exp2(whole), x)
    return mlir.create("stablehlo.select", [is_power, whole, near], [x.type]).result


def _like(x: Value, number: float) -> Value:
    element = x.type.element_type
    real = ir.RankedTensorType.get([], getattr(element, "element_type", element))
    scalar = mlir.convert(
        mlir.constant(f"{number:.17e}", real), ir.RankedTensorType.get([], element)
    )
    axes = {"broadcast_dimensions": ir.DenseI64ArrayAttr.get([])}
    if x.type.has_static_shape:
        return mlir.create("stablehlo.broadcast_in_dim", [scalar], [x.type], **axes).result
    operands = [scalar, _shape_of(x)]
    return mlir.create("stablehlo.dynamic_broadcast_in_dim", operands, [x.type], **axes).result


def _shape_of(x: Value) -> Value:
    one = ir.Type.parse("tensor<1xi32>")
    sizes = [stablehlo.get_dimension_size(x, axis) for axis in range(x.type.rank)]
    return stablehlo.concatenate([stablehlo.reshape(one, size) for size in sizes], 0)


# With the type that each is computed in.
_EXPANSIONS: dict[str, tuple[Callable[..., Value], str]] = {
    "stablehlo.fma": (_fma, "f64"),
    "stablehlo.exp2": (_exp2, "f32"),
    "stablehlo.log2": (_log2, "f32"),
}
