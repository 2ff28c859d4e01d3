"""Keeps the effect of a subnormal constant, as in `log(p + 1e-40)`, where the CPU would flush it.

What leads from the constant to a logarithm, a root, a divisor or a comparison is done in float64.
"""

import numpy as np

from pjrtctx._compiler.ir import arrays, constants, mlir
from pjrtctx._compiler.ir.mlir import Module, Operation, Value, ir
from pjrtctx._compiler.ir.rounding import named

_CARRIERS = set(arrays.MOVES) | named(
    "add subtract multiply negate abs maximum minimum clamp select convert"
)
_GUARDED = named("log sqrt rsqrt power divide compare")
MAX_STEPS = 8  # from the constant


def apply(module: Module) -> None:
    for op in mlir.walk(module, "stablehlo.constant"):
        if (numbers := constants.floats(op.result)) is None:
            continue
        if not ((numbers != 0) & (abs(numbers) < np.finfo(np.float32).tiny)).any():
            continue
        # float64 has no wider type, so one of its own becomes the least normal number.
        least = np.maximum(abs(numbers), np.finfo(np.float64).tiny * (numbers != 0))
        least *= 1 + 2**-40  # LLVM would go back to float32 if that could hold the number
        with ir.InsertionPoint(op):
            dense = ir.DenseElementsAttr.get(np.array(np.copysign(least, numbers)))
            wide = mlir.create("stablehlo.constant", [], [dense.type], value=dense).result
            wide = wide if numbers.ndim else arrays.broadcast(wide, [], op.result.type.shape)
        _follow(op.result, wide, MAX_STEPS)


def _follow(value: Value, wide: Value, steps: int) -> None:
    for user in dict.fromkeys(mlir.users(value)) if steps else ():
        if user.name not in _CARRIERS | _GUARDED or not _is_float(user.operands[-1]):
            continue
        with ir.InsertionPoint(user):
            if user.name == "stablehlo.convert":
                twin = wide if _is_float(user.result) else None
            else:
                twin = _widened(user, value, wide)
            if user.name in _GUARDED:
                user.result.replace_all_uses_with(mlir.convert(twin, user.result.type))
        if twin is not None and user.name in _CARRIERS:
            _follow(user.result, twin, steps - 1)


def _widened(op: Operation, value: Value, wide: Value) -> Value:
    operands = [
        wide if x == value else arrays.cast(x, "f64") if _is_float(x) else x for x in op.operands
    ]
    type = arrays.shaped(wide, op.result.type.shape) if _is_float(op.result) else op.result.type
    return mlir.recreate(op, operands, [type]).result


def _is_float(x: Value) -> bool:
    return arrays.has_type(x, "bf16", "f32", "f64") and x.type.has_static_shape
