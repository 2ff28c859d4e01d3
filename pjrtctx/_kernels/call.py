"""Replaces a value, and the elementwise operations that follow it, by a call of a kernel."""

from collections.abc import Sequence

import numpy as np

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.mlir import Type, Value, ir
from pjrtctx._compiler.sites import RESERVED_PREFIX
from pjrtctx._kernels import epilogue, native


def replace(
    result: Value,
    handler: str,
    parameters: dict[str, int | str],
    operands: Sequence[Value],
    scratch: Sequence[Type] = (),
) -> None:
    """Makes `handler` compute `result`, which it sees as a matrix of `parameters["columns"]`.

    Kernels write float32 or int32, so a narrower float is converted afterwards. XLA allocates
    `scratch` along with the run's other temporary arrays.
    """
    fused = epilogue.following(result, int(parameters["columns"]))
    last = fused.result
    with mlir.rewriting(last) as redirect:
        steps, read = fused.build()
        numbers = [*native.struct(handler, **parameters), len(steps), len(read)]
        numbers += [number for step in steps for number in native.struct("Step", **step)]
        dense = ir.DenseElementsAttr.get(np.array(numbers, np.int64))
        described = mlir.create("stablehlo.constant", [], [dense.type], value=dense).result
        element = ir.Type.parse("i32" if arrays.has_type(last, "i32") else "f32")
        types = [ir.RankedTensorType.get(last.type.shape, element), *scratch]
        call = mlir.ffi_call(RESERVED_PREFIX + handler, [described, *operands, *read], types)
        redirect(mlir.convert(call.results[0], last.type))
    for op in reversed(fused.operations):  # or another kernel would take them for its own
        op.erase()
