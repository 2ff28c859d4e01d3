"""Building and recognising operations on arrays. Moves of data fold into those before them."""

import math
from collections.abc import Sequence
from typing import Any

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.mlir import Operation, Type, Value, ir
from pjrtctx._dtypes import BY_MLIR

ELEMENTWISE = frozenset(
    f"stablehlo.{name}"
    for name in (
        *("abs", "add", "and", "clamp", "compare", "convert", "divide", "exponential"),
        *("floor", "log", "logistic", "maximum", "minimum", "multiply", "negate", "not", "or"),
        *("power", "rsqrt", "select", "sign", "sqrt", "subtract", "tanh", "log_plus_one"),
        *("exponential_minus_one", "is_finite", "round_nearest_even", "sine", "cosine"),
    )
)


def nbytes(value: Value) -> float:
    """Infinite for what is no array of ours."""
    element = BY_MLIR.get(str(getattr(value.type, "element_type", "")))
    return math.prod(value.type.shape) * element.bits / 8 if element else math.inf


def has_type(value: Value, *elements: str) -> bool:
    return str(value.type.element_type) in elements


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
    if op := mlir.producer(value, "stablehlo.broadcast_in_dim"):
        axes = [order.index(axis) for axis in listed(op, "broadcast_dimensions")]
        return broadcast(op.operands[0], axes, shape)
    type = shaped(value, shape)
    return mlir.create("stablehlo.transpose", [value], [type], permutation=integers(order)).result


def reshape(value: Value, shape: Sequence[int]) -> Value:
    if value.type.shape == list(shape):
        return value
    return mlir.create("stablehlo.reshape", [value], [shaped(value, shape)]).result


def broadcast(value: Value, axes: Sequence[int], shape: Sequence[int]) -> Value:
    type, where = shaped(value, shape), integers(axes)
    op = mlir.create("stablehlo.broadcast_in_dim", [value], [type], broadcast_dimensions=where)
    return op.result


def along_last(vector: Value, like: Value) -> Value:
    return broadcast(vector, [like.type.rank - 1], like.type.shape)


def section(value: Value, starts: Sequence[int], ends: Sequence[int]) -> Value:
    return mlir.create(
        "stablehlo.slice",
        [value],
        [shaped(value, [end - start for start, end in zip(starts, ends, strict=True)])],
        start_indices=integers(starts),
        limit_indices=integers(ends),
        strides=integers([1] * len(starts)),
    ).result


def pad_last(value: Value, size: int) -> Value:
    """With zeros, up to `size`."""
    *leading, last = value.type.shape
    none = [0] * value.type.rank
    if last == size:
        return value
    return mlir.create(
        "stablehlo.pad",
        [value, mlir.constant(0.0, shaped(value, []))],
        [shaped(value, [*leading, size])],
        edge_padding_low=integers(none),
        edge_padding_high=integers([*none[1:], size - last]),
        interior_padding=integers(none),
    ).result


def is_zero(value: Value) -> bool:
    """For a float32 array."""
    while op := mlir.producer(value, "stablehlo.broadcast_in_dim", "stablehlo.transpose"):
        value = op.operands[0]
    constant = mlir.producer(value, "stablehlo.constant")
    if constant is None or not _is_splat(constant):
        return False
    return bool(constant.attributes["value"].get_splat_value().value == 0)


def channel_vector(value: Value) -> Value | None:
    """If `value` varies along its last axis at most, its values along that."""
    shape = value.type.shape
    if 0 in shape or not _varying_axes(value, depth=12) <= {len(shape) - 1}:
        return None
    source = value
    while op := mlir.producer(source, "stablehlo.broadcast_in_dim", "stablehlo.reshape"):
        source = op.operands[0]
        if source.type.shape == shape[-1:] and _varying_axes(value, depth=12):
            return source
    return reshape(
        section(value, [0] * len(shape), [1] * (len(shape) - 1) + shape[-1:]), shape[-1:]
    )


def _is_splat(constant: Operation) -> bool:
    if not has_type(constant.result, "f32", "f64"):
        return False
    return bool(getattr(constant.attributes["value"], "is_splat", False))


def _varying_axes(value: Value, depth: int) -> set[int]:
    every = {axis for axis, size in enumerate(value.type.shape) if size != 1}
    op = mlir.producer(value) if depth and every else None
    if op is None:
        return every
    if op.name == "stablehlo.constant" and _is_splat(op):
        return set()
    if op.name in ELEMENTWISE:
        return set().union(*(_varying_axes(each, depth // 2) for each in op.operands))
    if op.name == "stablehlo.broadcast_in_dim":
        places = listed(op, "broadcast_dimensions")
    elif op.name == "stablehlo.transpose":
        places = inverse(listed(op, "permutation"))
    else:
        return every
    return {places[axis] for axis in _varying_axes(op.operands[0], depth - 1)}
