"""Replaces a value, and the elementwise operations that follow it, by a call of a kernel."""

from collections.abc import Sequence

import numpy as np

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.mlir import Operation, Type, Value, ir
from pjrtctx._compiler.kernels import epilogue
from pjrtctx._compiler.kernels.epilogue import Epilogue
from pjrtctx._compiler.kernels.live import Span
from pjrtctx._kernels.native import RESERVED_PREFIX, Fields, struct
from pjrtctx._kernels.parameters import epilogue as encoded_epilogue

FLOAT_TYPES = {"f32": "FLOAT32", "f16": "FLOAT16", "bf16": "BFLOAT16"}  # as matmul.h names them


def replace(
    result: Value,
    handler: str,
    parameters: Fields,
    operands: Sequence[Value],
    scratch: Sequence[Type] = (),
    spans: Sequence[Span] = (),
) -> None:
    """Makes `handler` compute `result`, which it sees as a matrix of `parameters["columns"]`.

    Kernels write float32, int32 or bytes, so a narrower float is converted afterwards. XLA
    allocates `scratch` along with the run's other temporary arrays.
    """
    writes_bytes = handler == "window" or arrays.has_type(result, "i32")
    fused = epilogue.following(result, int(parameters["columns"]), writes_bytes)
    last = fused.result
    with mlir.rewriting(last) as redirect:
        is_whole = arrays.has_type(last, "i32", *epilogue.BYTES)
        element = last.type.element_type if is_whole else ir.F32Type.get()
        types = [ir.RankedTensorType.get(last.type.shape, element), *scratch]
        redirect(
            mlir.convert(create(handler, parameters, operands, fused, types, spans), last.type)
        )
    # They stay in the program until the pass ends, but no other kernel may take them for its own.
    for op in reversed(fused.operations):
        detach(op)


def create(
    handler: str,
    parameters: Fields,
    operands: Sequence[Value],
    fused: Epilogue,
    types: list[Type],
    spans: Sequence[Span] = (),
) -> Value:
    steps, read = fused.build()
    rooms = [0 if span.size is None else span.room for span in spans]
    out_type = epilogue.BYTES.get(str(types[0].element_type), "FLOAT32")
    numbers = struct(handler, **parameters) + encoded_epilogue(steps, len(read), rooms, out_type)
    read = [span.size for span in spans if span.size is not None] + read
    given = [constant(numbers), *operands, *read]
    return mlir.ffi_call(RESERVED_PREFIX + handler, given, types).results[0]


def constant(parameters: Sequence[int]) -> Value:
    dense = ir.DenseElementsAttr.get(np.array(parameters, np.int64))
    return mlir.create("stablehlo.constant", [], [dense.type], value=dense).result


def detach(op: Operation) -> None:
    """Makes an operation whose result is no longer used stop using its operands."""
    with ir.InsertionPoint(op):
        for index, operand in enumerate(op.operands):
            op.operands[index] = arrays.filled(0, operand)
