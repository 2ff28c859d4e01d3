"""The kernels that have no epilogue, which an operator calls by name in either executor.

Each function here takes the shapes and types of a kernel's operands, and its options. It returns
the parameters and the results, and refuses whatever would make the kernel leave its arrays.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pjrtctx._kernels.native import Fields, struct
from pjrtctx._types.dtypes import DType

PREFIX = "pjrtctx_plain_"  # of the custom calls that stand for these kernels until the passes

F32, F64, I32, I64, U32 = map(np.dtype, ("f4", "f8", "i4", "i8", "u4"))
NUMBERS = F32, F64, I32, I64
CELLS = "PLAIN", "RESET_EARLY", "RESET_LATE", "LONG_TERM"
COMBINATIONS = "SUM", "SMALLEST", "LARGEST"
NODE_WORDS = 10  # in the struct TreeNode
PART = 2**15  # elements, of which `extremes` gives a pair for each


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType


Description = tuple[Fields, list[Spec]]


def _require(spec: Spec, shape: Sequence[int], *dtypes: DType) -> None:
    if spec.shape != tuple(shape) or spec.dtype not in dtypes or 0 in spec.shape:
        raise ValueError(f"an operand of {spec.dtype}{list(spec.shape)} does not fit the others")


def _scan(x: Spec, axis: int, *dtypes: DType) -> Fields:
    _require(x, x.shape, *dtypes)
    at = range(len(x.shape))[axis]
    rows, columns = math.prod(x.shape[:at]), math.prod(x.shape[at + 1 :])
    return {"rows": rows, "length": x.shape[at], "columns": columns, "type": x.dtype.name.upper()}


def log_softmax(x: Spec) -> Description:
    return _scan(x, -1, F32), [x]


def running_sum(x: Spec, *, axis: int) -> Description:
    return _scan(x, axis, *NUMBERS), [x]


def extremes(x: Spec) -> Description:
    _require(x, x.shape, F32)
    rows = -(-math.prod(x.shape) // PART)
    return {"rows": rows, "length": math.prod(x.shape)}, [Spec((rows, 2), F32)]


def top(x: Spec, *, k: int, largest: int) -> Description:
    fields = _scan(x, -1, *NUMBERS) | {"k": k, "largest": largest}
    if not 0 < k <= x.shape[-1]:
        raise ValueError(f"it asks for {k} of {x.shape[-1]} elements")
    del fields["columns"]
    return fields, [Spec((*x.shape[:-1], k), I64)]


def suppress(boxes: Spec, scores: Spec, *, limit: int, **options: int) -> Description:
    images, classes, count = scores.shape
    _require(scores, scores.shape, F32)
    _require(boxes, (images, count, 4), F32)
    fields: Fields = {**options, "images": images, "classes": classes, "count": count}
    return fields | {"limit": limit}, [Spec((images, classes, limit), I64)]


def blend(matrix: Spec, places: Spec, shares: Spec) -> Description:
    (rows, columns), (taps, *points) = matrix.shape, places.shape
    _require(matrix, matrix.shape, F32)
    _require(places, shares.shape, I32)
    _require(shares, places.shape, F32)
    fields: Fields = {"rows": rows, "columns": columns, "count": math.prod(points), "taps": taps}
    return fields, [Spec((*points, columns), F32)]


def forest(
    x: Spec, roots: Spec, nodes: Spec, members: Spec, votes: Spec, *, targets: int, combination: int
) -> Description:
    """The last of `members` is only there so that the array is never empty."""
    rows, features = x.shape
    _require(x, x.shape, F32, F64)
    _require(roots, roots.shape[:1], U32)
    _require(nodes, (nodes.shape[0], NODE_WORDS), U32)
    _require(members, members.shape[:1], F64)
    _require(votes, (votes.shape[0], 2), F64)
    fields: Fields = {"rows": rows, "features": features, "type": x.dtype.name.upper()}
    fields |= {"trees": roots.shape[0], "nodes": nodes.shape[0], "members": members.shape[0] - 1}
    fields |= {
        "votes": votes.shape[0],
        "targets": targets,
        "combination": COMBINATIONS[combination],
    }
    return fields, [Spec((rows, targets), F64)]


def recurrent(
    given: Spec,
    weights: Spec,
    bias: Spec,
    states: Spec,
    lengths: Spec,
    *,
    cell: int,
    is_reverse: int,
) -> Description:
    (steps, items, ways, _), size, gates = given.shape, weights.shape[1], (1, 3, 3, 4)[cell]
    _require(given, (steps, items, ways, gates * size), F32)
    _require(weights, (ways, size, gates * size), F32)
    _require(bias, (ways, gates * size), F32)
    _require(states, (2, ways, items, size), F32)
    _require(lengths, (items,), I32)
    fields: Fields = {"cell": CELLS[cell], "gates": gates, "steps": steps, "ways": ways}
    fields |= {"items": items, "size": size, "is_reverse": is_reverse}
    return fields, [Spec((steps, ways, items, size), F32), states]


def multiply_doubles(a: Spec, b: Spec) -> Description:
    (*batch, m, k), n = a.shape, b.shape[-1]
    _require(a, a.shape, F64)
    _require(b, (*batch, k, n), F64)
    return {"items": math.prod(batch), "m": m, "n": n, "k": k}, [Spec((*batch, m, n), F64)]


_EVERY: tuple[Callable[..., Description], ...] = (
    *(log_softmax, running_sum, extremes, top, suppress),
    *(blend, forest, recurrent, multiply_doubles),
)
KERNELS = {each.__name__: each for each in _EVERY}


def described(name: str, operands: Sequence[Any], **options: int) -> tuple[list[int], list[Spec]]:
    """Returns a kernel's parameters and results. Each operand is a pair of a shape and a dtype."""
    fields, results = KERNELS[name](*map(Spec._make, operands), **options)
    for each in results:
        _require(each, [max(size, 1) for size in each.shape], each.dtype)
    return struct(name, **fields), results
