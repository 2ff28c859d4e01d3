"""Hands matmuls to the kernel in matmul.h."""

from pjrtctx._compiler.ir import arrays, matmuls, mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.matmuls import Side
from pjrtctx._compiler.ir.mlir import Operation, Value, ir
from pjrtctx._compiler.kernels import call, epilogue, live, packing
from pjrtctx._compiler.kernels.live import Span
from pjrtctx._compiler.kernels.packing import FLOATS, Weight
from pjrtctx._kernels import layouts, parameters
from pjrtctx._kernels.native import HAS_QUADS, Fields

LEAST_WORK = 4096  # multiplications; XLA fuses smaller matmuls with their neighbours
LEAST_COLUMNS = 8  # with fewer, most of a tile is wasted
FEW_ROWS, LONG_COLUMN = 4, 64  # but a few long inner products use no tile


def rewrite(op: Operation, constants: ConstantAnalysis) -> None:
    if not matmuls.is_ordinary(op, constants):
        return
    left, right = matmuls.sides(op)
    items, m, k = (left.size(axes) for axes in left[1:])
    n = right.size(right.free)
    if items * m * n * k < LEAST_WORK or (n < LEAST_COLUMNS and (m > FEW_ROWS or k < LONG_COLUMN)):
        return
    with ir.InsertionPoint(op):
        weight, result = packing.find(right, constants), op.result
        value, sizes = live.unmasked(left.value, [*left.batch, *left.free])
        left, spans = left._replace(value=value), live.spans(value, left.free, sizes) * (items == 1)
        if is_integer(op, value, weight):
            narrow, count, fields, operands = in_words(value, weight, k, takes_quads=items == 1)
            a = arrays.reshape(left._replace(value=narrow).arranged(*left[1:]), [items * m, k])
            a, k_in_words = arrays.pad_to_multiple(a, 1, count), -(-k // count)
        elif is_float(op):
            a, k_in_words = arrays.cast(left.arranged(*left[1:]), "f32"), k
            if not weight.is_packable and weight.scale and packing.has_column_scales(weight):
                weight = _scale_afterwards(op, weight)
            fields, operands = right_side(weight, right)
        else:
            return
    _, height, width = (span.room for span in [*spans, *[Span(1)] * 3][:3])
    fields |= parameters.product(items, m, n, k_in_words, height, width)
    call.replace(result, "matmul", fields, [a, *operands], spans=spans)


def is_float(op: Operation) -> bool:
    return all(arrays.has_type(value, *FLOATS) for value in (*op.operands, op.result))


def is_integer(op: Operation, left: Value, weight: Weight) -> bool:
    """Returns whether `op` multiplies bytes, less their zero points, and sums in 32 bits."""
    is_exact = arrays.has_type(op.result, "i32") and all(map(packing.is_byte, _terms(left)))
    return is_exact and packing.is_for_pairs(weight)


def _terms(centred: Value) -> list[Value]:
    """Returns the stored numbers, and their zero points if they have any."""
    centred = arrays.untransposed(centred)[0]
    difference = mlir.producer(centred, "stablehlo.subtract")
    return list(difference.operands) if difference else [centred]


def _unsigned_zero(centred: Value) -> Value | None:
    """Returns the one number, if there is one, whose addition makes all of these fit in uint8."""
    stored, *zeros = _terms(centred)
    stored = packing.unwidened(stored)
    if not arrays.has_type(stored, "i8", "ui8") or any(map(arrays.varying_axes, zeros)):
        return None
    shift = mlir.constant(128 * arrays.has_type(stored, "i8"), ir.Type.parse("tensor<i32>"))
    for zero in zeros:
        zero = arrays.cast(arrays.reshape(arrays.unbroadcast(zero, ()), []), "i32")
        shift = mlir.elementwise("add", shift, zero)
    return shift


def _unsigned(centred: Value, zero: Value) -> Value:
    wide = arrays.broadcast(zero, [], centred.type.shape)
    if (stored := epilogue.bytes_behind(_terms(centred)[0])) and arrays.has_type(stored, "ui8"):
        return arrays.transpose(stored, arrays.untransposed(centred)[1])
    return arrays.cast(mlir.elementwise("add", arrays.cast(centred, "i32"), wide), "ui8")


def in_words(
    centred: Value, weight: Weight, run: int, takes_quads: bool
) -> tuple[Value, int, Fields, list[Value]]:
    """Returns the left side in narrow numbers, how many make a word, and the right side."""
    if HAS_QUADS and takes_quads and (zero := _unsigned_zero(centred)):
        fields, operands = packing.in_quads(weight, run)
        return _unsigned(centred, zero), 4, fields, [*operands, zero]
    return arrays.cast(centred, "i16"), 2, *packing.in_pairs(weight, run)


def right_side(weight: Weight, as_written: Side) -> tuple[Fields, list[Value]]:
    """Packs a weight if that costs no memory, or spares each run dequantising all of it."""
    is_plain, side = packing.is_plain(weight), weight.side
    rows, n = side.size(side.batch + side.contracted), side.size(side.free)
    if is_plain and not layouts.pads_little(rows, n):
        return packing.in_place(weight)
    if weight.is_packable if is_plain else weight.is_constant and not weight.side.batch:
        return packing.packed(weight)
    return packing.in_place(weight if is_plain else Weight(as_written))


def _scale_afterwards(op: Operation, weight: Weight) -> Weight:
    side, shape = weight.side, op.result.type.shape
    scales = arrays.unbroadcast(weight.scale, [*side.batch, *side.free])
    scales = side._replace(value=scales).arranged(side.batch, side.contracted, side.free)
    places = [*range(len(side.batch)), *range(len(shape) - len(side.free), len(shape))]
    scales = arrays.reshape(scales, [shape[axis] for axis in places])
    scales = mlir.convert(arrays.broadcast(scales, places, shape), op.result.type)
    with mlir.rewriting(op.result) as redirect:
        redirect(mlir.elementwise("multiply", op.result, scales))
    return weight._replace(scale=None)
