"""Writes batch normalisation out as arithmetic, which a kernel's epilogue can then take over."""

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.mlir import Operation, elementwise, ir


def expand(main: Operation, constants: ConstantAnalysis) -> None:
    for op in mlir.walk(main, "stablehlo.batch_norm_inference"):
        x, scale, offset, mean, variance = op.operands
        if not arrays.has_type(x, "f32", "f64"):
            continue
        with ir.InsertionPoint(op):
            epsilon = mlir.constant(f"{op.attributes['epsilon'].value:.17e}", variance.type)
            deviation = elementwise("sqrt", elementwise("add", variance, epsilon))
            factor = elementwise("divide", scale, deviation)
            steps = ("subtract", mean), ("multiply", factor), ("add", offset)
            for name, vector in steps:
                spread = arrays.broadcast(
                    vector, [op.attributes["feature_index"].value], x.type.shape
                )
                x = elementwise(name, x, spread)
        mlir.replace(op, [x])
