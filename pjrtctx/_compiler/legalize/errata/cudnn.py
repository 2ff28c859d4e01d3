"""Errata for the convolutions that a GPU's compiler hands to its vendor's library."""

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.mlir import Operation, Value, elementwise, ir, stablehlo

LIMB_BITS = 16  # float64 holds the sum of two million products of such numbers exactly


def reverse_kernel(op: Operation) -> None:
    taps = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    pairs = zip(taps.kernel_spatial_dimensions, arrays.listed(op, "window_reversal"), strict=False)
    if axes := [axis for axis, is_reversed in pairs if is_reversed]:
        kernel, listed = op.operands[1], arrays.integers(axes)
        reverse = mlir.create("stablehlo.reverse", [kernel], [kernel.type], dimensions=listed)
        op.operands[1] = reverse.result
        del op.attributes["window_reversal"]


def convolve_integers_as_floats(op: Operation) -> None:
    """Multiplies the operands limb by limb, and sums the parts with wrap-around."""
    element = op.result.type.element_type
    is_whole = all(isinstance(x.type.element_type, ir.IntegerType) for x in op.operands)
    if not is_whole or not getattr(element, "width", 0) > 1 or not op.result.type.has_static_shape:
        return
    wide = ir.RankedTensorType.get(op.result.type.shape, ir.F64Type.get())
    total = arrays.cast(mlir.constant(0.0, wide), "i64")
    for a, a_shift in _limbs(op.operands[0]):
        for b, b_shift in _limbs(op.operands[1]):
            if (shift := a_shift + b_shift) < element.width:
                sums = mlir.recreate(op, [a, b], [wide]).result
                whole = arrays.cast(elementwise("round_nearest_even", sums), "i64")
                part = elementwise("shift_left", whole, arrays.filled(shift, whole))
                total = elementwise("add", total, part)
    op.result.replace_all_uses_with(mlir.convert(total, op.result.type))


def _limbs(x: Value) -> list[tuple[Value, int]]:
    """Returns the parts of whole numbers in float64, each with the bit at which it starts."""
    shifts, whole, limbs = range(0, x.type.element_type.width, LIMB_BITS), arrays.cast(x, "i64"), []
    for shift in shifts:
        limb = elementwise("shift_right_arithmetic", whole, arrays.filled(shift, whole))
        if shift != shifts[-1]:  # the last one has the sign
            limb = elementwise("and", limb, arrays.filled(2**LIMB_BITS - 1, whole))
        limbs.append((arrays.cast(limb, "f64"), shift))
    return limbs
