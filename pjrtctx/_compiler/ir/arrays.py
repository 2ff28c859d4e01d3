"""Building and recognising operations on arrays. Moves of data fold into those before them."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.mlir import Operation, Type, Value, ir
from pjrtctx._types.dtypes import BY_MLIR

ELEMENTWISE = frozenset(
    f"stablehlo.{name}"
    for name in (
        *("abs", "add", "and", "clamp", "compare", "convert", "divide", "exponential"),
        *("floor", "log", "logistic", "maximum", "minimum", "multiply", "negate", "not", "or"),
        *("power", "rsqrt", "select", "sign", "sqrt", "subtract", "tanh", "log_plus_one"),
        *("exponential_minus_one", "is_finite", "round_nearest_even", "sine", "cosine"),
    )
)
MOVES = ("stablehlo.broadcast_in_dim", "stablehlo.transpose", "stablehlo.reshape")


def nbytes(value: Value) -> float:
    """Returns the bytes that `value` takes, or infinity if it is not a plain array."""
    type = value.type
    element = BY_MLIR.get(str(getattr(type, "element_type", "")))
    return math.prod(type.shape) * element.bits / 8 if element else math.inf


def has_type(value: Value, *elements: str) -> bool:
    return str(value.type.element_type) in elements


def shape(value: Value) -> list[int]:
    return list(value.type.shape)


def shaped(value: Value, shape: Sequence[int]) -> Type:
    return ir.RankedTensorType.get(list(shape), value.type.element_type)


def integers(values: Sequence[int]) -> Any:
    return ir.DenseI64ArrayAttr.get(list(values))


def listed(op: Operation, name: str, default: Sequence[int] = ()) -> list[int]:
    attribute = mlir.attribute(op, name)
    return list(default if attribute is None else attribute)


def inverse(permutation: Sequence[int]) -> list[int]:
    return [list(permutation).index(axis) for axis in range(len(permutation))]


def untransposed(value: Value) -> tuple[Value, list[int]]:
    """What `value` is a transpose of, and by which permutation."""
    permutation = list(range(value.type.rank))
    while op := mlir.producer(value, "stablehlo.transpose"):
        inner = listed(op, "permutation")
        value, permutation = op.operands[0], [inner[axis] for axis in permutation]
    return value, permutation


def transpose(value: Value, permutation: Sequence[int]) -> Value:
    value, inner = untransposed(value)
    order = [inner[axis] for axis in permutation]
    shape = [value.type.shape[axis] for axis in order]
    if order == sorted(order):
        return value
    if (moved := [axis for axis in order if value.type.shape[axis] != 1]) == sorted(moved):
        return reshape(value, shape)
    if op := mlir.producer(value, "stablehlo.broadcast_in_dim"):
        axes = [order.index(axis) for axis in listed(op, "broadcast_dimensions")]
        return broadcast(op.operands[0], axes, shape)
    type = shaped(value, shape)
    return mlir.create("stablehlo.transpose", [value], [type], permutation=integers(order)).result


def reshape(value: Value, shape: Sequence[int]) -> Value:
    while value.type.shape != list(shape) and (op := mlir.producer(value, "stablehlo.reshape")):
        value = op.operands[0]
    if value.type.shape == list(shape):
        return value
    return mlir.create("stablehlo.reshape", [value], [shaped(value, shape)]).result


def broadcast(value: Value, axes: Sequence[int], shape: Sequence[int]) -> Value:
    type, where = shaped(value, shape), integers(axes)
    op = mlir.create("stablehlo.broadcast_in_dim", [value], [type], broadcast_dimensions=where)
    return op.result


def section(
    value: Value, starts: Sequence[int], ends: Sequence[int], steps: Sequence[int] = ()
) -> Value:
    steps = steps or [1] * len(starts)
    shape = [len(range(*axis)) for axis in zip(starts, ends, steps, strict=True)]
    if shape == value.type.shape:
        return value
    return mlir.create(
        "stablehlo.slice",
        [value],
        [shaped(value, shape)],
        start_indices=integers(starts),
        limit_indices=integers(ends),
        strides=integers(steps),
    ).result


def concatenate(values: Sequence[Value], axis: int) -> Value:
    if len(values) == 1:
        return values[0]
    shape = values[0].type.shape
    shape[axis] = sum(each.type.shape[axis] for each in values)
    types, where = [shaped(values[0], shape)], mlir.integer(axis)
    return mlir.create("stablehlo.concatenate", list(values), types, dimension=where).result


def pad(
    value: Value, fill: Value, low: Sequence[int], high: Sequence[int], interior: Sequence[int]
) -> Value:
    if not any((*low, *high, *interior)):
        return value
    axes = zip(value.type.shape, low, high, interior, strict=True)
    shape = [before + n + max(n - 1, 0) * gap + after for n, before, after, gap in axes]
    return mlir.create(
        "stablehlo.pad",
        [value, fill],
        [shaped(value, shape)],
        edge_padding_low=integers(low),
        edge_padding_high=integers(high),
        interior_padding=integers(interior),
    ).result


def pad_to_multiple(value: Value, axis: int, multiple: int) -> Value:
    """Pads the end of an axis with zeros, until its size is a multiple of `multiple`."""
    none, high = [0] * value.type.rank, [0] * value.type.rank
    high[axis] = -value.type.shape[axis] % multiple
    return pad(value, filled(0, value, []), none, high, none) if high[axis] else value


def filled(number: float, like: Value, shape: Sequence[int] | None = None) -> Value:
    """A constant with the element type of `like`, and by default its shape."""
    type = like.type if shape is None else shaped(like, shape)
    element = type.element_type
    if isinstance(element, ir.ComplexType):
        return mlir.constant(f"({number:.17e}, 0.0)", type)
    scalar = (ir.FloatAttr if isinstance(element, ir.FloatType) else ir.IntegerAttr).get
    dense = ir.DenseElementsAttr.get_splat(type, scalar(element, number))
    return mlir.create("stablehlo.constant", [], [type], value=dense).result


def iota(shape: Sequence[int], axis: int, element: str) -> Value:
    type = ir.RankedTensorType.get(list(shape), ir.Type.parse(element))
    return mlir.create("stablehlo.iota", [], [type], iota_dimension=mlir.integer(axis)).result


def total(value: Value, axis: int) -> Value:
    return reduce(value, "add", 0, [axis])


def reduce(value: Value, name: str, identity: float, axes: Sequence[int]) -> Value:
    start = filled(identity, value, [])
    types = [shaped(value, [n for at, n in enumerate(value.type.shape) if at not in axes])]
    op = ir.Operation.create(
        "stablehlo.reduce", types, [value, start], {"dimensions": integers(axes)}, regions=1
    )
    block = op.regions[0].blocks.append(start.type, start.type)
    with ir.InsertionPoint(block):
        mlir.create("stablehlo.return", [mlir.elementwise(name, *block.arguments)], [])
    return op.result


def cast(value: Value, element: str) -> Value:
    return mlir.convert(value, ir.RankedTensorType.get(value.type.shape, ir.Type.parse(element)))


def select(condition: Value, chosen: Value, other: Value) -> Value:
    return mlir.create("stablehlo.select", [condition, chosen, other], [chosen.type]).result


def is_nan_test(condition: Value, x: Value) -> bool:
    test = mlir.producer(condition, "stablehlo.compare")
    return bool(test and set(test.operands) == {x} and mlir.direction(test) == "NE")


def splat(value: Value) -> float | None:
    """The number in every element of `value`, if it is plainly a real constant."""
    while op := mlir.producer(value, *MOVES):
        value = op.operands[0]
    constant = mlir.producer(value, "stablehlo.constant")
    if constant is None or not _is_splat(constant):
        return None
    return float(constant.attributes["value"].get_splat_value().value)


def varying_axes(value: Value) -> set[int]:
    """Returns the axes along which `value` may vary. It is a broadcast along the others."""
    return _varying_axes(value, depth=12)


def spread(value: Value) -> tuple[Value, dict[int, int]]:
    """Looks through broadcasts, transposes and the reshapes that only add or drop axes of size 1.

    Returns what `value` is made from, and the axis of `value` for each of its longer axes.
    """
    places = {axis: axis for axis in long_axes(value)}
    while op := mlir.producer(value, *MOVES):
        source = op.operands[0]
        if op.name == "stablehlo.reshape":
            before, after = long_axes(source), long_axes(value)
            if [source.type.shape[n] for n in before] != [value.type.shape[n] for n in after]:
                break
            moves = dict(zip(before, after, strict=True))
        elif op.name == "stablehlo.transpose":
            moves = dict(enumerate(inverse(listed(op, "permutation"))))
        else:
            moves = dict(enumerate(listed(op, "broadcast_dimensions")))
        value, places = source, {axis: places[moves[axis]] for axis in long_axes(source)}
    return value, places


def long_axes(value: Value) -> list[int]:
    return [axis for axis, size in enumerate(value.type.shape) if size != 1]


def unreshaped(value: Value) -> Value:
    while op := mlir.producer(value, "stablehlo.reshape"):
        value = op.operands[0]
    return value


def unbroadcast(value: Value, axes: Collection[int]) -> Value:
    """Cuts `value`, which must vary only along `axes`, to the size 1 along every other axis."""
    shape = [size if axis in axes else 1 for axis, size in enumerate(value.type.shape)]
    source, places = spread(value)
    if list(places.values()) == [axis for axis, size in enumerate(shape) if size != 1]:
        return reshape(source, shape)
    return section(value, [0] * len(shape), shape)


def _is_splat(constant: Operation) -> bool:
    if not isinstance(constant.result.type.element_type, ir.FloatType | ir.IntegerType):
        return False
    return bool(getattr(constant.attributes["value"], "is_splat", False))


def _varying_axes(value: Value, depth: int) -> set[int]:
    source, places = spread(value)
    op = mlir.producer(source) if depth and places else None
    if op is not None and splat(source) is not None:
        return set()
    if op is not None and op.name in ELEMENTWISE:
        inner = set[int]().union(*(_varying_axes(each, depth // 2) for each in op.operands))
        return {places[axis] for axis in inner}
    return set(places.values())
