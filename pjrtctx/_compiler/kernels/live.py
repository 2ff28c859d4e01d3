"""Finds the masks that a program with ranges puts on an operand, so that a kernel can replace them.

A mask is `select(iota < size, x, fill)` along one axis. A kernel that is given the size reads and
computes only what lies within it, and leaves the rest of its result unwritten. If no kernel takes
the operation, its masks stay, and XLA applies them.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.mlir import Operation, Value

Sizes = Mapping[int, Value]  # a uint32 scalar for some of an array's axes


class Span(NamedTuple):
    """One of the three axes whose real size a kernel can be told."""

    room: int
    size: Value | None = None


def mask_of(op: Operation | None) -> tuple[int, Value] | None:
    """Returns the axis and the size, if an operation is a mask."""
    if op is None or op.name != "stablehlo.select":
        return None
    source, places = arrays.spread(op.operands[0])
    test = mlir.producer(source, "stablehlo.compare")
    if not test or len(places) != 1 or "pjrtctx.ranges" not in _function_of(op).attributes:
        return None
    iota, size = test.operands
    if not mlir.producer(iota, "stablehlo.iota") or not arrays.has_type(iota, "ui32"):
        return None
    return next(iter(places.values())), arrays.spread(size)[0]


def is_real(shape: Sequence[int], axis: int, size: Value) -> Value:
    """Returns the condition of a new mask."""
    places = arrays.iota([shape[axis]], 0, "ui32")
    limit = arrays.broadcast(arrays.reshape(size, []), [], [shape[axis]])
    return arrays.broadcast(mlir.compare("LT", places, limit), [axis], shape)


def _function_of(op: Operation) -> Operation:
    return op if op.name == "func.func" else _function_of(op.parent)


def masks(value: Value, axes: Collection[int], fill: float | None = None) -> tuple[Value, Sizes]:
    """Returns a value without its masks along these axes, and their sizes."""
    sizes: dict[int, Value] = {}
    while (mask := mask_of(op := mlir.producer(value))) and op and mask[0] in axes:
        if mask[0] in sizes or (fill is not None and arrays.splat(op.operands[2]) != fill):
            break
        value, sizes[mask[0]] = op.operands[1], mask[1]
    return value, sizes


def unmasked(value: Value, axes: Collection[int], fill: float | None = None) -> tuple[Value, Sizes]:
    """Does what `masks` does, also through transposes and axes of size 1, which it builds again."""
    if op := mlir.producer(value, "stablehlo.reshape"):
        old, new = (arrays.long_axes(each) for each in (op.operands[0], value))
        if [op.operands[0].type.shape[n] for n in old] == [value.type.shape[n] for n in new]:
            wanted = [before for before, after in zip(old, new, strict=True) if after in axes]
            inner, sizes = unmasked(op.operands[0], wanted, fill)
            moved = {new[old.index(axis)]: size for axis, size in sizes.items()}
            return arrays.reshape(inner, value.type.shape) if sizes else value, moved
    source, order = arrays.untransposed(value)
    inner, sizes = masks(source, [order[axis] for axis in axes], fill)
    if not sizes:
        return value, {}
    return arrays.transpose(inner, order), {order.index(axis): n for axis, n in sizes.items()}


def after_masks(value: Value) -> Value:
    """Returns what is made of a value whose only use is to be masked."""
    while len(users := mlir.users(value)) == 1 and mask_of(users[0]):
        value = users[0].result
    return value


def spans(value: Value, axes: Sequence[int], sizes: Sizes) -> list[Span]:
    """Merges the neighbours among these axes that do not vary. Over three are of no use."""
    found: list[Span] = []
    for axis in axes:
        room = value.type.shape[axis]
        if axis not in sizes and found and found[-1].size is None:
            found[-1] = Span(found[-1].room * room)
        elif room > 1:
            found.append(Span(room, sizes.get(axis)))
    return found if sizes and len(found) <= 3 else []


def of_image(image: Value, sizes: Sizes) -> list[Span]:
    """Returns the spans of the batch, the height and the width. The channels come last."""
    batch, *pixels = (Span(n, sizes.get(axis)) for axis, n in enumerate(image.type.shape[:-1]))
    return [batch, *[Span(1)] * (2 - len(pixels)), *pixels]
