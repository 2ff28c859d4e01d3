"""Has a program take the float32 weights that are held in 16 bits."""

from collections.abc import Mapping

import numpy as np

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.function import edit
from pjrtctx._compiler.ir.mlir import Operation, Value, ir
from pjrtctx._compiler.optimize.hoist import required
from pjrtctx._kernels.copies import NARROW_TYPES, narrow
from pjrtctx._types.dtypes import BY_DTYPE

_MARK = "pjrtctx.widens"
_MOVES = ("stablehlo.transpose", "stablehlo.reshape")


def contents(lifted: dict[Value, bytes]) -> dict[Value, str]:
    """Narrows the contents of the matrices that lose nothing by it, and returns their types."""
    elements = {}
    for value, data in lifted.items():
        if arrays.has_type(value, "f32") and len(value.type.shape) in (2, 3):
            wide = np.frombuffer(data, np.float32)
            for dtype in NARROW_TYPES:
                if narrow(wide, short := np.empty(len(wide), dtype)):
                    lifted[value], elements[value] = short.tobytes(), BY_DTYPE[dtype].mlir
                    break
    return elements


def retype(main: Operation, elements: Mapping[Value, str]) -> None:
    """Gives each of these inputs its narrow type, and converts it for what used it."""
    with edit(main) as function, function.at_start():
        for weight, element in elements.items():
            wide = mlir.create("stablehlo.convert", [weight], [weight.type])
            weight.replace_all_uses_except(wide.result, wide)
            wide.attributes[_MARK] = ir.UnitAttr.get()
            weight.set_type(ir.RankedTensorType.get(weight.type.shape, ir.Type.parse(element)))
        function.reread_outputs()


def convert_late(main: Operation, constants: ConstantAnalysis) -> None:
    """Moves each conversion past what only picks or rearranges elements."""
    pending = [op for op in mlir.walk(main, "stablehlo.convert") if _MARK in op.attributes]
    for op in pending:
        for user in dict.fromkeys(mlir.users(op.result)):
            picks = user.name in ("stablehlo.gather", "stablehlo.dynamic_slice")
            if (picks or user.name in _MOVES) and user.operands[0] == op.result:
                with ir.InsertionPoint(user):
                    pending.append(_after(user, op.operands[0]))


def _after(user: Operation, narrow: Value) -> Operation:
    type = ir.RankedTensorType.get(user.result.type.shape, narrow.type.element_type)
    moved = mlir.create(
        user.name, [narrow, *list(user.operands)[1:]], [type], **mlir.attributes(user)
    )
    wide = mlir.create("stablehlo.convert", [moved.result], [user.result.type])
    wide.attributes[_MARK] = ir.UnitAttr.get()
    mlir.replace(user, [wide.result])
    return wide


def widen_the_rest(main: Operation, constants: ConstantAnalysis) -> None:
    """A weight that no kernel reads narrow is widened once, at load, and not in every run."""
    for op in mlir.walk(main, "stablehlo.convert"):
        if _MARK in op.attributes:
            del op.attributes[_MARK]
            if op.result in constants:
                required(op.result)
