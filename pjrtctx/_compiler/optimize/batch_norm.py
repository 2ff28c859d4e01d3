"""Folds what scales and shifts a convolution's channels, as batch normalisation does, into it.

This changes rounding.
"""

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.arrays import along_last
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.mlir import Operation, Value, elementwise, ir
from pjrtctx._compiler.optimize import channels_last

_AFFINE = tuple(f"stablehlo.{name}" for name in ("add", "subtract", "multiply", "divide"))
_COMMUTATIVE = ("add", "multiply")


def expand(main: Operation, constants: ConstantAnalysis) -> None:
    """Writes out the operation that torch_xla uses, for the later passes to see through."""
    for op in mlir.walk(main, "stablehlo.batch_norm_inference"):
        x, scale, offset, mean, variance = op.operands
        if not arrays.has_type(x, "f32", "f64"):
            continue
        with ir.InsertionPoint(op):
            epsilon = mlir.constant(f"{op.attributes['epsilon'].value:.17e}", variance.type)
            deviation = elementwise("sqrt", elementwise("add", variance, epsilon))
            steps = ("subtract", mean), ("divide", deviation), ("multiply", scale), ("add", offset)
            for name, vector in steps:
                spread = arrays.broadcast(
                    vector, [op.attributes["feature_index"].value], x.type.shape
                )
                x = elementwise(name, x, spread)
        mlir.replace(op, [x])


def fold(main: Operation, constants: ConstantAnalysis) -> None:
    for op in mlir.walk(main, "stablehlo.convolution"):
        is_last = op.attributes["dimension_numbers"] == channels_last.dimension_numbers(
            op.result.type.rank
        )
        uniform = len({str(v.type.element_type) for v in (*op.operands, op.result)}) == 1
        exact = uniform and arrays.has_type(op.result, "f32", "f64")
        if (
            is_last
            and exact
            and op.result not in constants
            and constants.can_replace(op.operands[1])
        ):
            _fold(op, constants)


def _fold(convolution: Operation, constants: ConstantAnalysis) -> None:
    value, kernel = convolution.result, convolution.operands[1]
    steps: list[tuple[str, Value]] = []
    while (step := _next_step(value, constants)) is not None:
        op, vector = step
        value = op.result
        steps.append((op.name.removeprefix("stablehlo."), vector))
    if len(mlir.users(kernel)) > 1 or all(name in ("add", "subtract") for name, _ in steps):
        return
    with ir.InsertionPoint(mlir.producer(value)):
        scale, shift = (mlir.constant(number, steps[0][1].type) for number in (1.0, 0.0))
        for name, vector in steps:
            shift = elementwise(name, shift, vector)
            scale = elementwise(name, scale, vector) if name in ("multiply", "divide") else scale
        kernel = elementwise("multiply", kernel, along_last(scale, kernel))
        folded = mlir.recreate(convolution, [convolution.operands[0], kernel], [value.type]).result
        value.replace_all_uses_with(elementwise("add", folded, along_last(shift, folded)))


def _next_step(value: Value, constants: ConstantAnalysis) -> tuple[Operation, Value] | None:
    """The one use of `value`, if it applies a fixed number to each channel, and those numbers."""
    if (found := mlir.sole_use(value, *_AFFINE)) is None:
        return None
    op, other = found
    if other not in constants or not (op.operands[0] == value or op.name.endswith(_COMMUTATIVE)):
        return None
    if op.name == "stablehlo.divide" and not _is_deviation(other):
        return None  # a zero would turn infinite results into NaN
    with ir.InsertionPoint(op):
        vector = arrays.channel_vector(other)
    return None if vector is None else (op, vector)


def _is_deviation(value: Value) -> bool:
    moves = ("stablehlo.broadcast_in_dim", "stablehlo.reshape", "stablehlo.transpose")
    while op := mlir.producer(value, *moves):
        value = op.operands[0]
    root = mlir.producer(value, "stablehlo.sqrt")
    return root is not None and mlir.producer(root.operands[0], "stablehlo.add") is not None
