"""Finds the elementwise operations after a kernel that it can apply itself. See epilogue.h."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from pjrtctx._compiler.ir import arrays, mlir, rounding
from pjrtctx._compiler.ir.mlir import Operation, Value, ir
from pjrtctx._compiler.kernels import live
from pjrtctx._kernels import expressions
from pjrtctx._kernels.expressions import Node
from pjrtctx._kernels.native import Fields

MAX_OPERATIONS = 80  # enough for the exact GELU, as JAX writes it
BYTES = {"i8": "INT8", "ui8": "UINT8"}  # as types.h names them


class Access(NamedTuple):
    """How a step reads an array that has the result's shape, but may be a broadcast."""

    value: Value
    axes: set[int]  # those that are really stored
    strides: Fields


class Epilogue(NamedTuple):
    result: Value
    operations: list[Operation]
    steps: list[Fields]  # a step that reads an array has its place in `accesses` as its index
    accesses: list[Access]

    def build(self) -> tuple[list[Fields], list[Value]]:
        """Returns the steps, and the arrays that they read, made at the insertion point."""
        steps = [
            step | self.accesses[int(step["index"])].strides if step["source"] == "ARRAY" else step
            for step in self.steps
        ]
        return steps, [
            _as_floats(arrays.unbroadcast(each.value, each.axes)) for each in self.accesses
        ]


def _as_floats(value: Value) -> Value:
    """The steps take a mask as floats that have all of their bits set, or none."""
    if not arrays.has_type(value, "i1"):
        return value
    bits = mlir.elementwise("negate", arrays.cast(value, "i32"))
    type = ir.RankedTensorType.get(value.type.shape, ir.F32Type.get())
    return mlir.create("stablehlo.bitcast_convert", [bits], [type]).result


def bytes_behind(value: Value) -> Value | None:
    op = mlir.producer(value, "stablehlo.convert")
    return op.operands[0] if op and arrays.has_type(op.operands[0], *BYTES) else None


def following(start: Value, columns: int, writes_bytes: bool = False) -> Epilogue:
    """Returns the longest epilogue after `start` of which the program needs only the last value."""
    return _longest(start, Node("START"), [], columns, writes_bytes)


def starting_with(op: Operation, columns: int) -> Epilogue | None:
    """Returns the longest one that also does `op`, and so needs no kernel before it."""
    first = _node(op, {}, accesses := list[Access](), columns)
    return _longest(op.result, first, accesses, columns, writes_bytes=True) if first else None


def _longest(
    start: Value, first: Node, accesses: list[Access], columns: int, writes_bytes: bool
) -> Epilogue:
    nodes = {start: first}
    operations: list[Operation] = []
    candidates = []
    waiting = set(mlir.users(start)) if arrays.has_type(start, "f32", "i32") else set()
    block = start.owner.operation.block  # moving work out of a loop or a branch would change it
    while waiting and len(operations) < MAX_OPERATIONS and all(o.block == block for o in waiting):
        waiting.remove(op := reduce(_earlier, waiting))
        if (node := _node(op, nodes, accesses, columns)) is None:
            break
        nodes[op.result] = node
        operations.append(op)
        is_storable = arrays.has_type(op.result, "f32", *(BYTES if writes_bytes else ()))
        if not waiting and is_storable and not bytes_behind(op.result):  # which are the smaller
            candidates.append((list(operations), list(accesses)))
        waiting.update(mlir.users(op.result))
    for operations, accesses in reversed(candidates):
        result = operations[-1].result
        if (steps := expressions.steps(nodes[result])) is not None:
            return Epilogue(result, operations, steps, accesses)
    return Epilogue(start, [], [], [])


def _earlier(a: Operation, b: Operation) -> Operation:
    return a if a.is_before_in_block(b) else b


def _node(
    op: Operation, nodes: dict[Value, Node], accesses: list[Access], columns: int
) -> Node | None:
    name, operands = _name(op), list(op.operands)
    if name == "reshape":
        return nodes[operands[0]]
    if name == "convert":
        return _converted(nodes[operands[0]], operands[0], op.result)
    if name not in expressions.FORMULAS or live.mask_of(op):  # which is for the next kernel
        return None
    inputs = []
    for position, value in enumerate(operands):
        is_mask = name == "select" and position == 0
        if not is_mask and not arrays.has_type(value, "f32"):
            return None
        if value in nodes:
            inputs.append(nodes[value])
        elif not is_mask and (number := arrays.splat(value)) is not None:
            inputs.append(expressions.number(number))
        elif value.type.shape == op.result.type.shape and (
            node := _dequantized(value, accesses, columns)
        ):
            inputs.append(node)
        elif value.type.shape == op.result.type.shape and (
            access := next(_accesses(value, math.prod(op.result.type.shape), columns), None)
        ):
            inputs.append(Node("ARRAY", index=len(accesses)))
            accesses.append(access)
        else:
            return None
    if name == "divide" and inputs[1].number is not None and rounding.is_rounded(op.result):
        return Node("DIVIDE", *inputs)  # and not a product with the reciprocal
    if name == "add" and any(x.number for x in inputs) and rounding.is_delicate(op.result):
        return Node("ROUNDED_ADD", *inputs)
    return expressions.FORMULAS[name](*inputs)


def _converted(node: Node, old: Value, new: Value) -> Node | None:
    """The steps hold a byte as a float."""
    if arrays.has_type(old, "f32") and (name := BYTES.get(str(new.type.element_type))):
        return expressions.FORMULAS[name.lower()](node)
    if not arrays.has_type(new, "f32"):
        return None
    if arrays.has_type(old, "i32"):
        return Node("TO_FLOAT", node)
    return node if arrays.has_type(old, *BYTES) else None


def _dequantized(value: Value, accesses: list[Access], columns: int, depth: int = 2) -> Node | None:
    """Reads bytes where they lie, and takes their zero point and their scale along."""
    stored = bytes_behind(value) if arrays.has_type(value, "f32") else None
    if stored and (access := next(_accesses(stored, math.prod(value.type.shape), columns), None)):
        kind = BYTES[str(stored.type.element_type)]
        accesses.append(access._replace(strides=access.strides | {"type": kind}))
        return Node("ARRAY", index=len(accesses) - 1)
    op = mlir.producer(value, "stablehlo.subtract", "stablehlo.multiply") if depth else None
    if not op or (number := arrays.splat(op.operands[1])) is None:
        return None
    inner = _dequantized(op.operands[0], accesses, columns, depth - 1)
    return inner and expressions.FORMULAS[_name(op)](inner, expressions.number(number))


def _name(op: Operation) -> str:
    if op.name == "stablehlo.composite":
        return str(op.attributes["name"].value)
    if op.name == "stablehlo.custom_call":
        return mlir.target(op).replace("mhlo.", "chlo.")
    if op.name == "stablehlo.compare" and not mlir.is_total_order(op):
        return mlir.direction(op)
    return str(op.name.removeprefix("stablehlo."))


def _accesses(value: Value, size: int, columns: int) -> Iterator[Access]:
    """Yields the ways to read `value` that do not make XLA write a broadcast out in full."""
    shape, varying, rows = value.type.shape, arrays.varying_axes(value), size // columns
    if not varying:
        yield Access(value, varying, {"item_rows": rows})
    long_axes = {axis for axis, length in enumerate(shape) if length > 1}
    if varying == long_axes:
        yield Access(value, varying, {"item_rows": rows, "row_stride": columns, "column_stride": 1})
    # The axes fall into those of the items, of an item's rows and of the columns.
    split = next((n for n in range(len(shape) + 1) if math.prod(shape[n:]) == columns), None)
    for middle in range(0 if split is None else split + 1):
        groups = [long_axes & set(range(*ends)) for ends in ((middle,), (middle, split or 0))]
        groups.append(long_axes - groups[0] - groups[1])
        stored = [bool(group & varying) for group in groups]
        if all(
            group <= varying for group, is_stored in zip(groups, stored, strict=True) if is_stored
        ):
            by_item, by_row, by_column = stored
            item_rows, row = math.prod(shape[middle:split]), columns if by_column else 1
            strides: Fields = {
                "item_rows": item_rows,
                "item_stride": by_item * (item_rows if by_row else 1) * row,
                "row_stride": by_row * row,
                "column_stride": by_column,
            }
            yield Access(value, varying, strides)
    # A mask for attention has the same rows for each head of an item.
    if len(shape) == 4 and split == 3 and varying == long_axes - {1}:
        by_head: Fields = {"item_rows": shape[2], "item_stride": shape[2] * columns}
        by_head |= {"row_stride": columns, "column_stride": 1, "item_repeats": shape[1] - 1}
        yield Access(value, varying, by_head)
