"""Sets the precision of the matrix products and convolutions that did not ask for one."""

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.mlir import Module, ir, stablehlo


def apply(module: Module, precision: str) -> None:
    default = stablehlo.PrecisionAttr.get("DEFAULT")
    wanted = ir.ArrayAttr.get([stablehlo.PrecisionAttr.get(precision.upper())] * 2)
    for op in mlir.walk(module, "stablehlo.dot", "stablehlo.dot_general", "stablehlo.convolution"):
        asked = mlir.attribute(op, "precision_config") or ()
        if all(each == default for each in asked) and "algorithm" not in op.attributes:
            op.attributes["precision_config"] = wanted
