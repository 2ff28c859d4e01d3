"""Runs an elementwise expression as a kernel's epilogue, and reads its arrays where they lie."""

import math
from array import array as packed_numbers
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from pjrtctx._graph.element_types import FLOAT32
from pjrtctx._kernels import _native, copies, expressions, parameters, plain
from pjrtctx._kernels.expressions import Node
from pjrtctx._kernels.native import HANDLERS, PANEL_WIDTH, RESERVED_PREFIX, Fields, struct
from pjrtctx._types.dtypes import Array, DType

# Runs a kernel, given its result, its epilogue's steps, and the arrays that those read.
Launch = Callable[[Array, bytes, Sequence[Array]], None]
Layout = tuple[tuple[int, ...], tuple[int, ...], DType]  # an array's shape, strides and type

MAX_REMEMBERED = 4096  # sets of parameters
SMALL_TYPES: dict[DType, str] = {  # that an epilogue reads and writes, besides those of four bytes
    np.dtype(name): kind.upper()
    for name, kind in (("float16",) * 2, ("int8",) * 2, ("uint8",) * 2, ("bool", "uint8"))
}


def encoded(numbers: Sequence[int]) -> bytes:
    return packed_numbers("q", numbers).tobytes()


NO_STEPS = encoded(parameters.epilogue((), 0))


def launcher(handler: str, fields: bytes, *operands: Array, scratch: int = 0) -> Launch:
    """`scratch` is the number of floats that the kernel needs as a second result."""

    def launch(out: Array, steps: bytes, read: Sequence[Array]) -> None:
        results = (out, np.empty(scratch, np.float32)) if scratch else (out,)
        address = HANDLERS[RESERVED_PREFIX + handler]
        _native.call_kernel(address, len(results), *results, fields + steps, *operands, *read)

    return launch


def memory_order(x: Array) -> list[int]:
    """Returns an array's axes from the outermost in memory to the innermost."""
    return _by_stride(x.strides)


def _by_stride(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=strides.__getitem__, reverse=True)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def evaluate(
    shape: tuple[int, ...],
    result: Node,
    leaves: Sequence[Array],
    launch: Launch | None,
    order: tuple[int, ...] | None,
    dtype: DType = FLOAT32,
) -> Array:
    """Without a kernel of its own, the result lies in memory as its largest array does."""
    if 0 in shape:
        return np.empty(shape, dtype)
    plan = _plan(shape, result, order, dtype, *[(x.shape, x.strides, x.dtype) for x in leaves])
    if plan.copied:
        whole = (np.broadcast_to(x, shape).transpose(plan.order) for x in leaves)
        pairs = enumerate(zip(leaves, whole, strict=True))
        leaves = [copies.copied(y) if at in plan.copied else x for at, (x, y) in pairs]
    (launch or plan.launch)(out := np.empty(plan.shape, dtype), plan.steps, leaves)
    return out.transpose(plan.inverse)


class _Plan(NamedTuple):
    shape: tuple[int, ...]  # of the result as it lies in memory
    order: Sequence[int]
    inverse: Sequence[int]
    steps: bytes
    copied: Sequence[int]  # the arrays that no step can read where they lie
    launch: Launch  # for when no kernel comes first


@lru_cache(MAX_REMEMBERED)
def _plan(
    logical: tuple[int, ...],
    result: Node,
    own: tuple[int, ...] | None,
    dtype: DType,
    *leaves: Layout,
) -> _Plan:
    whole = (steps for shape, steps, _ in leaves if shape == logical and 0 not in steps)
    order = own or _by_stride(next(whole, range(len(logical), 0, -1)))
    shape = tuple(logical[axis] for axis in order)
    strides = [_strides(*each, order) for each in leaves]
    count = 1 if own else _column_axes(shape, strides)
    found = [_access(shape, each, count) for each in strides]
    in_order = _access(shape, [math.prod(shape[at + 1 :]) for at in range(len(shape))], count)
    accesses = [each or in_order or {} for each in found]
    rows, columns, tail = math.prod(shape[:-count]), math.prod(shape[-count:]), 0
    if rows == 1 and not own:  # which is cut into rows that make tiles
        (rows, tail), columns = divmod(columns, PANEL_WIDTH), PANEL_WIDTH
        accesses = [_flat(rows, int(each["column_stride"])) for each in accesses]
    accesses = [each | {"type": _type(x[2])} for each, x in zip(accesses, leaves, strict=True)]
    bare = steps_of(result)
    assert bare is not None
    steps = [
        step | accesses[int(step["index"])] if step["source"] == "ARRAY" else step for step in bare
    ]
    copied = [at for at, each in enumerate(found) if each is None]
    fields = struct("elementwise", images=1, height=1, width=rows, columns=columns, tail=tail)
    launch = launcher("elementwise", encoded(fields))
    steps_bytes = encoded(parameters.epilogue(steps, len(leaves), (), _type(dtype)))
    return _Plan(shape, order, inverse(order), steps_bytes, copied, launch)


@lru_cache(MAX_REMEMBERED)
def steps_of(result: Node) -> list[Fields] | None:
    """Returns None if the expression needs more slots than a kernel has."""
    return expressions.steps(result, fuses=False)


def _type(dtype: DType) -> str:
    return SMALL_TYPES.get(dtype, "FLOAT32")


def _flat(rows: int, stride: int) -> Fields:
    line = PANEL_WIDTH * stride
    fields: Fields = {"item_rows": max(rows, 1), "item_stride": rows * line}
    return fields | {"row_stride": line, "column_stride": stride}


def _strides(
    shape: Sequence[int], strides: Sequence[int], dtype: DType, order: Sequence[int]
) -> list[int]:
    own = [
        step // dtype.itemsize if size > 1 else 0 for size, step in zip(shape, strides, strict=True)
    ]
    own = [0] * (len(order) - len(shape)) + own
    return [own[axis] for axis in order]


def merged(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """Returns the size and the stride of each run of axes that could be one axis."""
    axes: list[tuple[int, int]] = []
    for size, step in zip(shape, strides, strict=True):
        if size > 1:
            outer = axes.pop()[0] if axes and axes[-1][1] == size * step else 1
            axes.append((outer * size, step))
    return axes


def _column_axes(shape: Sequence[int], every: Sequence[Sequence[int]]) -> int:
    """Returns how many of the last axes all of the arrays can take as one."""
    counts = range(len(shape), 1, -1)
    fitting = (n for n in counts if all(len(merged(shape[-n:], s[-n:])) < 2 for s in every))
    return next(fitting, 1)


def _access(shape: Sequence[int], strides: Sequence[int], count: int) -> Fields | None:
    """Returns how a step reads an array, or None if it cannot. See Step in epilogue.h."""
    ((_, column),) = merged(shape[-count:], strides[-count:]) or [(1, 0)]
    axes = merged(shape[:-count], strides[:-count])
    repeats = axes.pop(1)[0] if len(axes) == 3 and not axes[1][1] else 1
    if column not in (0, 1) or len(axes) > 2 or min(strides, default=0) < 0:
        return None
    (_, item), (rows, row) = [(1, 0), (1, 0), *axes][-2:]
    fields: Fields = {"item_rows": rows, "item_stride": item, "item_repeats": repeats - 1}
    return fields | {"row_stride": row, "column_stride": column}


def kernel(name: str, *operands: Any, **options: int) -> Any:
    """Runs one of the kernels that have no epilogue."""
    arrays = [x if x.flags.c_contiguous else copies.copied(x) for x in map(np.asarray, operands)]
    address, fields, specs = _described(name, *[(x.shape, x.dtype) for x in arrays], **options)
    results = [np.empty(*each) for each in specs]
    _native.call_kernel(address, len(results), *results, fields, *arrays)
    return results[0] if len(results) == 1 else results


@lru_cache(MAX_REMEMBERED)
def _described(name: str, *operands: Any, **options: int) -> tuple[int, bytes, list[plain.Spec]]:
    numbers, results = plain.described(name, operands, **options)
    return HANDLERS[RESERVED_PREFIX + name], encoded(numbers), results
