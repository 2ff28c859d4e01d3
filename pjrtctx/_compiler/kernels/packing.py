"""The right side of the matmul kernel: finds how a weight is stored, and packs it into panels.

What is decided here depends on the weight alone, never on the number of rows. All the
specialisations of a model therefore ask for the same form, and share it.
"""

from typing import NamedTuple

from pjrtctx._compiler.ir import arrays, matmuls, mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.matmuls import Side
from pjrtctx._compiler.ir.mlir import Value
from pjrtctx._compiler.ir.patterns import Op
from pjrtctx._compiler.optimize.hoist import required
from pjrtctx._kernels import layouts
from pjrtctx._kernels.native import PANEL_WIDTH, Fields

FLOATS = ("f32", "bf16", "f16")
_TYPES = {"f32": "FLOAT32", "bf16": "BFLOAT16", "f16": "FLOAT16", "i8": "INT8", "ui8": "UINT8"}
_NIBBLES = ("i4", "ui4")

_WIDENED = Op("convert", "stored")
_CENTRED = (Op("subtract", _WIDENED, "zero"), _WIDENED)
_DEQUANTIZED = (*(Op("multiply", each, "scale") for each in _CENTRED), *_CENTRED)
_LAYER = Op("reshape", Op("dynamic_slice", "stack", "layer", name="slice"))


class Weight(NamedTuple):
    """A right side, as `(side.value - zero) * scale`. The last two have the first one's axes."""

    side: Side
    zero: Value | None = None
    scale: Value | None = None
    stack: Side | None = None  # if it is one layer of an array, such as `scan` takes
    layer: Value | None = None
    is_packable: bool = False  # whether a packed copy could take its place
    is_constant: bool = False


def find(side: Side, constants: ConstantAnalysis) -> Weight:
    """Looks through the operations that widen a weight or take it from a stack."""
    used = side.value
    weight = _dequantized(side.untransposed()) or Weight(side)
    side = weight.side.untransposed()
    shrinks_by = arrays.nbytes(used) / arrays.nbytes(side.value)
    found, shape = _LAYER.match(side.value), side.value.type.shape
    if found and found["slice"].type.shape == [1, *shape] == [1, *found["stack"].type.shape[1:]]:
        used, shrinks_by = found["stack"], 1
        stack = side.moved(used, list(range(1, used.type.rank)))
        weight = weight._replace(
            stack=stack._replace(batch=[0, *stack.batch]), layer=found["layer"]
        )
    is_packable = constants.can_replace(used, shrinks_by) and matmuls.is_only_multiplied(used)
    return weight._replace(is_packable=is_packable, is_constant=used in constants)


def _dequantized(side: Side) -> Weight | None:
    if (op := mlir.producer(side.value, "stablehlo.reshape")) and len(side.contracted) == 1:
        # Weights that are quantised in groups have an axis for the groups, which is then merged.
        (axis,), inner, shape = side.contracted, op.operands[0], side.value.type.shape
        if (
            inner.type.shape[:axis] + inner.type.shape[axis + 2 :]
            == shape[:axis] + shape[axis + 1 :]
        ):
            side = side.moved(inner, [n + (n > axis) for n in range(len(shape))])
            side = side._replace(contracted=list(range(axis, axis + 2)))
            if inner.type.rank != len(shape) + 1:
                return None
    for found in filter(None, (pattern.match(side.value) for pattern in _DEQUANTIZED)):
        stored, is_plain = found["stored"], len(found) == 1
        widens_exactly = arrays.has_type(side.value, "f32") and is_plain
        kinds = ("i8", "ui8", *_NIBBLES, *(("bf16", "f16") if widens_exactly else ()))
        weight = Weight(side._replace(value=stored), found.get("zero"), found.get("scale"))
        is_wide = arrays.has_type(side.value, *FLOATS, "i16", "i32")
        if is_wide and arrays.has_type(stored, *kinds) and _varies_by_group(weight):
            return weight
    return None


def _group_axes(weight: Weight) -> int:
    """Returns how many of the contracted axes count the groups."""
    given = [value for value in (weight.zero, weight.scale) if value is not None]
    varying = set[int]().union(*map(arrays.varying_axes, given))
    return max(
        (n + 1 for n, axis in enumerate(weight.side.contracted) if axis in varying), default=0
    )


def _varies_by_group(weight: Weight) -> bool:
    side, count = weight.side, _group_axes(weight)
    return not count or (side.size(side.contracted[count:]) >= 8 and not side.batch)


def is_plain(weight: Weight) -> bool:
    """Returns whether the kernel can read the weight without packing it."""
    return weight.zero is weight.scale is None and arrays.has_type(weight.side.value, *_TYPES)


def has_column_scales(weight: Weight) -> bool:
    """Returns whether the weight is plain but for a scale, which could be applied to the result."""
    return is_plain(weight._replace(scale=None)) and not _group_axes(weight)


def in_place(weight: Weight) -> tuple[Fields, list[Value]]:
    """Returns the kernel's parameters and operands for a plain weight that is read as it lies."""
    side = weight.stack or weight.side.untransposed()
    if side.lies_as(side.batch, side.free, side.contracted):
        return _described(weight, side.value, "BY_COLUMN")
    if weight.stack and not side.lies_as(side.batch, side.contracted, side.free):
        return in_place(weight._replace(stack=None))  # only one layer need be transposed
    return _described(weight, side.arranged(side.batch, side.contracted, side.free), "BY_ROW")


def packed(weight: Weight) -> tuple[Fields, list[Value]]:
    """Returns the kernel's parameters and operands for a weight that is packed at load."""
    matrices = (weight.stack or weight.side).matrices()
    if is_plain(weight):
        return _described(weight, required(_panels(matrices)), "PANELS")
    # The kernel subtracts zero points only from unsigned numbers, so signed ones are shifted.
    is_nibble, shift = arrays.has_type(matrices, *_NIBBLES), 0
    if arrays.has_type(matrices, "i4") or (arrays.has_type(matrices, "i8") and weight.zero):
        shift = 8 if is_nibble else 128
        matrices = _shifted(matrices, shift, "ui8")
    panels = _in_nibbles(_panels(arrays.cast(matrices, "ui8"))) if is_nibble else _panels(matrices)
    fields, operands = _described(weight, required(panels), "PANELS")
    scales = arrays.cast(_by_group(weight, weight.scale, 1), "f32")
    zeros = _shifted(arrays.cast(_by_group(weight, weight.zero, 0), "f32"), shift, "f32")
    is_uniform = weight.zero is None or not arrays.varying_axes(weight.zero)
    zeros = _first_everywhere(zeros) if is_uniform else _panels(zeros)
    fields |= {
        "weight_type": "UINT4" if is_nibble else fields["weight_type"],
        "group_size": matrices.type.shape[1] // scales.type.shape[1],
        "zero_stride": 0 if is_uniform else PANEL_WIDTH,
    }
    return fields, [*operands, required(_panels(scales)), required(zeros)]


def is_for_pairs(weight: Weight) -> bool:
    """Returns whether the weight can be the right side of an integer matmul.

    It is then packed even if that takes a second copy, because XLA is a hundred times slower.
    """
    return (
        arrays.has_type(weight.side.value, "i8", "ui8")
        and weight.scale is None
        and (weight.zero is None or is_byte(weight.zero))
        and not (weight.zero and weight.side.batch and arrays.varying_axes(weight.zero))
        and not _group_axes(weight)
    )


def is_byte(value: Value) -> bool:
    """Returns whether every element of an integer array is known to have come from one byte."""
    if arrays.has_type(source := unwidened(value), "i16", "i32"):
        return abs(number) < 256 if (number := arrays.splat(source)) is not None else False
    return arrays.has_type(source, "i8", "ui8")


def unwidened(value: Value) -> Value:
    """Returns the integers that were only moved and converted to make `value`."""
    moves = "stablehlo.convert", *arrays.MOVES
    while arrays.has_type(value, "i16", "i32") and (op := mlir.producer(value, *moves)):
        value = op.operands[0]
    return value


def in_pairs(weight: Weight, run: int) -> tuple[Fields, list[Value]]:
    """Packs an 8-bit weight for the integer kernel. Each `run` of rows is padded to be even."""
    matrices, zeros = _signed(weight)
    fields, operands = _in_words(weight, matrices, run, 2)
    zeros = _panels(zeros)
    zeros = required(arrays.broadcast(zeros, range(4), [*zeros.type.shape, 2]))
    fields |= {"weight_type": "PAIRS", "zero_stride": PANEL_WIDTH}
    return fields, [*operands, zeros, zeros]  # the scales are read and ignored


def is_centred(weight: Weight) -> bool:
    return weight.zero is None and arrays.has_type(weight.side.value, "i8")


def in_quads(weight: Weight, run: int) -> tuple[Fields, list[Value]]:
    """Packs one 8-bit matrix in quads, with each column's sum less its zero points."""
    matrices, zeros = _signed(weight)
    depth, zeros = matrices.type.shape[1], arrays.cast(zeros, "i32")
    fields, operands = _in_words(weight, matrices, run, 4)
    sums = arrays.reshape(arrays.total(arrays.cast(matrices, "i32"), 1), zeros.type.shape)
    offsets = mlir.elementwise("multiply", zeros, arrays.filled(depth, zeros))
    sums = mlir.elementwise("subtract", sums, offsets)
    fields |= {"weight_type": "QUADS", "zero_stride": 0 if is_centred(weight) else PANEL_WIDTH}
    return fields, [*operands, required(_panels(sums)), required(_panels(zeros))]


def _signed(weight: Weight) -> tuple[Value, Value]:
    """Returns the matrices in int8, and the zero points that go with them in int16."""
    shift = -128 * arrays.has_type(matrices := weight.side.matrices(), "ui8")
    zeros = _shifted(_by_group(weight, weight.zero, 0), shift, "i16")
    return _shifted(matrices, shift, "i8"), zeros


def _in_words(weight: Weight, matrices: Value, run: int, count: int) -> tuple[Fields, list[Value]]:
    packed = required(layouts.words(arrays, matrices, run, count))
    fields, operands = _described(weight._replace(stack=None), packed, "PANELS")
    return fields | {"group_size": packed.type.shape[2]}, operands


def _described(weight: Weight, b: Value, layout: str) -> tuple[Fields, list[Value]]:
    layers = weight.stack.value.type.shape[0] if weight.stack else 0
    layer_bytes = int(arrays.nbytes(b)) // max(layers, 1)
    fields: Fields = {
        "layout": layout,
        "weight_type": _TYPES[str(b.type.element_type)],
        "b_item_bytes": layer_bytes // weight.side.size(weight.side.batch),
        "layers": layers,
        "layer_bytes": layer_bytes,
    }
    return fields, [b, arrays.cast(weight.layer, "i64")] if layers else [b]


def _panels(matrices: Value) -> Value:
    return layouts.panels(arrays, matrices)


def _in_nibbles(panels: Value) -> Value:
    *outer, width = panels.type.shape
    low = arrays.section(panels, [0] * 4, [*outer, width // 2])
    high = arrays.section(panels, [0, 0, 0, width // 2], [*outer, width])
    return mlir.elementwise("add", low, mlir.elementwise("multiply", high, arrays.filled(16, high)))


def _shifted(value: Value, shift: int, element: str) -> Value:
    if shift:
        value = arrays.cast(value, "f32" if element == "f32" else "i16")
        value = mlir.elementwise("add", value, arrays.filled(shift, value))
    return arrays.cast(value, element)


def _by_group(weight: Weight, value: Value | None, default: int) -> Value:
    """Returns scales or zero points with the shape [batch, groups, n]."""
    side = weight.side
    axes = [*side.batch, *side.free, *side.contracted[: _group_axes(weight)]]
    if value is None:
        shape = [n if axis in axes else 1 for axis, n in enumerate(side.value.type.shape)]
        value = mlir.constant(
            default, mlir.ir.RankedTensorType.get(shape, mlir.ir.Type.parse("i8"))
        )
    else:
        value = arrays.unbroadcast(value, axes)
    return side._replace(value=value).matrices()


def _first_everywhere(matrices: Value) -> Value:
    first = arrays.reshape(arrays.section(matrices, [0, 0, 0], [1, 1, 1]), [])
    return arrays.broadcast(first, [], [PANEL_WIDTH])
