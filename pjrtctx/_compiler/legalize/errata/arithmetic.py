"""Errata for elementwise arithmetic."""

import math

from pjrtctx._compiler.ir import arrays, mlir, rounding
from pjrtctx._compiler.ir.arrays import filled, select
from pjrtctx._compiler.ir.mlir import Operation, Value, compare, elementwise, ir, stablehlo
from pjrtctx._compiler.legalize.errata import barriers

ERF_IS_ONE = 3.8325069  # from here on, erf rounds to 1 in float32
INACCURATE_LOG1P = 0.25, 0.6  # the magnitudes of the negative arguments that XLA gets wrong


def keep_narrow_bitcast(op: Operation) -> None:
    widths = [getattr(v.type.element_type, "width", 64) for v in (op.operands[0], op.result)]
    if min(widths) < 8 and widths[0] != widths[1]:
        barriers.hide_operand(op, 0)


def keep_layout(op: Operation) -> None:
    """Folding these can give a constant another layout, which folded arithmetic then ignores."""
    if all(map(barriers.may_be_constant, op.operands)):
        for result in op.results:
            if sum(size != 1 for size in result.type.shape) > 1:
                barriers.hide(result)


def keep_integer_convolution(op: Operation) -> None:
    is_integer = isinstance(op.result.type.element_type, ir.IntegerType)
    if is_integer and all(map(barriers.may_be_constant, op.operands)):
        barriers.hide_operand(op, 0)


def keep_nans(op: Operation) -> None:
    if _is_float(op.result) and all(map(barriers.may_be_constant, op.operands)):
        barriers.hide_operand(op, 0)


def state_signedness(op: Operation) -> None:
    """StableHLO's folder compares integers as unsigned unless it is told otherwise."""
    element, stated = op.operands[0].type.element_type, mlir.attribute(op, "compare_type")
    is_signed = isinstance(element, ir.IntegerType) and element.is_signless and element.width > 1
    if is_signed and (stated is None or "NOTYPE" in str(stated)):
        op.attributes["compare_type"] = stablehlo.ComparisonTypeAttr.get("SIGNED")


def hide_crossed_bounds(op: Operation) -> None:
    """XLA assumes that a clamp's result is at least its lower bound."""
    low, high = arrays.splat(op.operands[0]), arrays.splat(op.operands[2])
    if low is None or high is None or not low <= high:
        barriers.hide(op.result)


def widen_operands(op: Operation) -> None:
    if arrays.has_type(op.result, "f32"):
        for index, operand in enumerate(op.operands):
            if arrays.has_type(operand, "bf16") and operand.type.rank > 2:
                op.operands[index] = arrays.cast(operand, "f32")
                barriers.hide_operand(op, index)


def keep_division(op: Operation) -> None:
    is_integer = isinstance(op.result.type.element_type, ir.IntegerType)
    may_be_zero = is_integer and not arrays.splat(op.operands[1])
    if may_be_zero and all(map(barriers.may_be_constant, op.operands)):
        barriers.hide_operand(op, 1)


def round_exactly(op: Operation) -> None:
    """A GPU's float32 quotient or root may be two places off. float64's rounds to the right one.

    LLVM would narrow the plain operation again, so a multiplication comes after it. XLA would drop
    a mere conversion to float32 if another such operation followed.
    """
    if _is_static(op.result, "f32") and rounding.is_rounded(op.result):
        a, *divisor = (arrays.cast(each, "f64") for each in op.operands)
        if divisor:
            wide = elementwise("multiply", a, elementwise("divide", filled(1, a), *divisor))
        else:
            root = elementwise("sqrt", elementwise("multiply", a, filled(4, a)))
            wide = elementwise("multiply", root, filled(0.5, a))
        bits = {"exponent_bits": mlir.integer(11, 32), "mantissa_bits": mlir.integer(23, 32)}
        rounded = mlir.create("stablehlo.reduce_precision", [wide], [wide.type], **bits).result
        op.result.replace_all_uses_with(arrays.cast(rounded, "f32"))


def is_rounded_twice(op: Operation) -> bool:
    """Returns whether a conversion between floats leads to a rounding or a comparison."""
    return _is_float(op.operands[0]) and _is_float(op.result) and rounding.is_rounded(op.result)


def multiplies_bytes(op: Operation) -> bool:
    return any(getattr(each.type.element_type, "width", 64) <= 8 for each in op.operands)


def hide_sign(op: Operation) -> None:
    """XLA takes these for non-negative, but they wrap around."""
    element = op.result.type.element_type
    if not isinstance(element, ir.IntegerType) or element.is_unsigned:
        return
    # Two operands of one kind may turn out to be one value.
    kinds = {getattr(mlir.producer(value), "name", value) for value in op.operands}
    if op.name != "stablehlo.multiply" or len(kinds) == 1:
        barriers.hide(op.result)


def compare_parts(op: Operation) -> None:
    """Compares the real parts or, where those are equal, the imaginary parts."""
    direction = mlir.direction(op)
    element = op.operands[0].type.element_type
    if not isinstance(element, ir.ComplexType) or direction in ("EQ", "NE"):
        return
    type = ir.RankedTensorType.get(op.result.type.shape, element.element_type)
    real, imaginary = (
        [mlir.create(f"stablehlo.{part}", [value], [type]).result for value in op.operands]
        for part in ("real", "imag")
    )
    for at in (0, 1):
        op.operands[at] = select(compare("EQ", *real), imaginary[at], real[at])


def accurate_log1p(op: Operation) -> None:
    """In the affected range, `1 + x` loses at most one bit."""
    if _is_static(x := op.operands[0], "f64"):
        with mlir.rewriting(op.result) as replace:
            plain = elementwise("log", elementwise("add", filled(1, x), x))
            replace(select(_is_inaccurate(elementwise("negate", x)), plain, op.result))


def accurate_atanh(op: Operation) -> None:
    if _computes(op, "atanh") and _is_static(x := op.operands[0], "f64"):
        with mlir.rewriting(op.result) as replace:
            one = filled(1, x)
            ratio = elementwise(
                "divide", elementwise("add", one, x), elementwise("subtract", one, x)
            )
            plain = elementwise("multiply", elementwise("log", ratio), filled(0.5, x))
            replace(select(_is_inaccurate(elementwise("abs", x)), plain, op.result))


def saturate_erf(op: Operation) -> None:
    if _computes(op, "erf") and _is_static(x := op.operands[0], "f32"):
        with mlir.rewriting(op.result) as replace:
            high = select(compare("GE", x, filled(ERF_IS_ONE, x)), filled(1, x), op.result)
            replace(select(compare("LE", x, filled(-ERF_IS_ONE, x)), filled(-1, x), high))


def atan2_of_zeros(op: Operation) -> None:
    y, x = op.operands
    if _is_static(x, "f16", "bf16", "f32", "f64"):
        with mlir.rewriting(op.result) as replace:
            zero = filled(0, x)
            turn = select(_has_sign_bit(y), filled(-math.pi, x), filled(math.pi, x))
            both = elementwise("and", compare("EQ", x, zero), compare("EQ", y, zero))
            replace(select(both, select(_has_sign_bit(x), turn, y), op.result))


def _computes(op: Operation, function: str) -> bool:
    if op.name == "stablehlo.custom_call":
        return mlir.target(op) == f"mhlo.{function}"
    name = op.attributes["name"].value if op.name == "stablehlo.composite" else op.name
    return bool(name == f"chlo.{function}")


def _is_float(x: Value) -> bool:
    return isinstance(x.type.element_type, ir.FloatType)


def _is_static(x: Value, *elements: str) -> bool:
    return arrays.has_type(x, *elements) and x.type.has_static_shape


def _is_inaccurate(magnitude: Value) -> Value:
    low, high = (filled(bound, magnitude) for bound in INACCURATE_LOG1P)
    return elementwise("and", compare("GT", magnitude, low), compare("LT", magnitude, high))


def _has_sign_bit(x: Value) -> Value:
    type = ir.RankedTensorType.get(
        x.type.shape, ir.IntegerType.get_signless(x.type.element_type.width)
    )
    bits = mlir.create("stablehlo.bitcast_convert", [x], [type]).result
    return compare("LT", bits, filled(0, bits))
