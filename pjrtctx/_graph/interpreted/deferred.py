"""`Deferred`: a large array that is computed when it is needed, so that one kernel does it all.

Elementwise arithmetic on it only builds an expression. That becomes the epilogue of the kernel that
made the array, or runs by itself. Anything else computes the array first, and then uses NumPy.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import is_
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from pjrtctx._graph.element_types import FLOAT32
from pjrtctx._graph.interpreted import epilogues
from pjrtctx._graph.interpreted.epilogues import MAX_REMEMBERED, Launch
from pjrtctx._kernels import expressions
from pjrtctx._kernels.expressions import FORMULAS, Node
from pjrtctx._kernels.native import INSTRUCTION_SET
from pjrtctx._types.dtypes import Array, DType

LEAST_SIZE = 2**14  # elements, below which NumPy is done before an expression is built
MAX_OPERATIONS = 24  # in one expression

BOOL, INT32 = np.dtype(bool), np.dtype(np.int32)
BYTES = np.dtype(np.uint8), np.dtype(np.int8)
_DEFERRED = {FLOAT32, *BYTES} if INSTRUCTION_SET else set()
_SMALL = list(epilogues.SMALL_TYPES) if INSTRUCTION_SET else []
_CONVERSIONS = {(each, FLOAT32) for each in _SMALL} | {(FLOAT32, x) for x in _SMALL if x != BOOL}
LEAST_NORMAL = float(np.finfo(np.float32).tiny)


def _as_one(mask: Node) -> Node:
    return Node("AND", mask, expressions.number(1))


def _unequal(a: Node, b: Node) -> Node:
    return Node("XOR", Node("EQUAL", a, b), Node("NUMBER", index=2**32 - 1))


_ARITHMETIC: dict[Any, Callable[..., Node]] = {
    **{each: FORMULAS[each.__name__] for each in (np.add, np.subtract, np.multiply, np.sqrt)},
    **{each: FORMULAS[each.__name__] for each in (np.maximum, np.minimum, np.tanh)},
    np.divide: partial(Node, "DIVIDE"),
    np.negative: FORMULAS["negate"],
    np.absolute: FORMULAS["abs"],
    np.exp: FORMULAS["exponential"],
    np.rint: FORMULAS["round_nearest_even"],
}
_COMPARISONS: dict[Any, Callable[..., Node]] = {
    np.less: FORMULAS["LT"],
    np.less_equal: FORMULAS["LE"],
    np.greater: FORMULAS["GT"],
    np.greater_equal: FORMULAS["GE"],
    np.equal: FORMULAS["EQ"],
    np.not_equal: _unequal,
    np.isnan: lambda x: _unequal(x, x),
}


class Pending(NamedTuple):
    """A kernel that has yet to run. Its result's axes lie in memory in this `order`."""

    launch: Launch
    order: tuple[int, ...]
    writes_bytes: bool


class Deferred(NDArrayOperatorsMixin):
    """If its type is a byte, its expression gives those whole numbers as floats."""

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DType,
        node: Node,
        leaves: Sequence[Array],
        pending: Pending | None = None,
        operations: int = 0,
    ) -> None:
        self.shape, self.dtype, self.ndim, self.size = shape, dtype, len(shape), math.prod(shape)
        self._node, self._leaves = node, leaves
        self._pending, self._operations = pending, operations
        self._array = leaves[0] if node is _FIRST and leaves[0].dtype == dtype else None

    def computed(self) -> Array:
        if self._array is None:
            node = _node(_as_one, self._node) if self.dtype == BOOL else self._node
            launch, order, writes_bytes = self._pending or (None, None, True)
            dtype = self.dtype if writes_bytes or self.dtype == INT32 else FLOAT32
            array = epilogues.evaluate(self.shape, node, self._leaves, launch, order, dtype)
            self._array = array if dtype == self.dtype else converted(array, self.dtype)
            self._leaves, self._pending = (), None
        return self._array

    def astype(self, dtype: Any) -> Any:
        if dtype == self.dtype:
            return self
        if dtype == FLOAT32 and self.dtype == INT32 and self._array is None:
            return Deferred(self.shape, FLOAT32, _node(_TO_FLOAT, self._node), (), self._pending)
        if dtype == FLOAT32 and self.dtype in BYTES and self._array is None:
            own = self._node, self._leaves, self._pending, self._operations
            return Deferred(self.shape, FLOAT32, *own)
        if dtype == FLOAT32 and self.dtype in BYTES:
            return Deferred(self.shape, FLOAT32, _FIRST, [self.computed()])
        if self.dtype == FLOAT32 and dtype in BYTES:
            return combined(FORMULAS[np.dtype(dtype).name], [self], np.dtype(dtype))
        return converted(self.computed(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if isinstance(options.get("out", [None])[0], Deferred):  # as in `x += 1`
            del options["out"]
        if method == "__call__" and not options:
            formula = _ARITHMETIC.get(ufunc) or _COMPARISONS.get(ufunc)
            dtype: Any = BOOL if ufunc in _COMPARISONS else FLOAT32
            if formula and (result := combined(formula, inputs, dtype)) is not None:
                return result
        return getattr(ufunc, method)(*map(computed, inputs), **options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.computed(), dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.computed(), name)

    def __getitem__(self, where: Any) -> Any:
        return self.computed()[where]

    def __len__(self) -> int:
        return self.shape[0]


def computed(x: Any) -> Any:
    return x.computed() if type(x) is Deferred else x


def deferring(x: Any) -> Any:
    """Returns a large array of float32 or of bytes as a Deferred, and anything else as it is."""
    if type(x) is np.ndarray and x.size >= LEAST_SIZE and x.dtype in _DEFERRED:
        return Deferred(x.shape, x.dtype, _FIRST, [x])
    return x


def converted(x: Any, dtype: Any) -> Any:
    """Does what `astype` does. A float must be within the range of a whole type."""
    if (
        type(x) is np.ndarray
        and x.size >= LEAST_SIZE
        and (x.dtype, np.dtype(dtype)) in _CONVERSIONS
    ):
        return epilogues.evaluate(x.shape, _FIRST, [x], None, None, np.dtype(dtype))
    return x.astype(dtype)


def from_kernel(
    launch: Launch,
    shape: Sequence[int],
    order: Sequence[int] = (),
    dtype: DType = FLOAT32,
    writes_bytes: bool = False,
) -> Any:
    """Returns a kernel's result. `order` has its axes as they lie in memory, if not in order."""
    if order or math.prod(shape) >= LEAST_SIZE:
        pending = Pending(launch, tuple(order or range(len(shape))), writes_bytes or dtype == INT32)
        result = Deferred(tuple(shape), dtype, _START, (), pending)
        return result if result.size >= LEAST_SIZE else result.computed()
    launch(out := np.empty(shape, dtype), epilogues.NO_STEPS, ())
    return out


def applied(name: str, x: Any) -> Any:
    """Applies one of the kernels' functions to float32, however few elements there are."""
    if isinstance(x, Deferred):
        return combined(FORMULAS[name], [x])
    return epilogues.evaluate(x.shape, _node(FORMULAS[name], _FIRST), [np.asarray(x)], None, None)


def chosen(condition: Any, a: Any, b: Any) -> Any:
    if Deferred in (type(condition), type(a), type(b)) and FLOAT32 in map(_dtype, (a, b)):
        result = combined(FORMULAS["select"], [condition, a, b], has_mask=True)
        if result is not None:
            return result
    return np.where(condition, a, b)


def combined(
    formula: Callable[..., Node],
    operands: Sequence[Any],
    dtype: DType = FLOAT32,
    has_mask: bool = False,
) -> Deferred | None:
    """Returns None if an operand is not of float32, or is a number that kernels take for zero."""
    shapes = {each.shape for each in operands if getattr(each, "shape", ())}
    shape = shapes.pop() if len(shapes) == 1 else _broadcast(*shapes)
    nodes: dict[int, Node] = {}
    leaves, pending, operations = list[Array](), None, 1
    for at, x in enumerate(operands):
        if type(x) not in (int, float) and _dtype(x) != (BOOL if has_mask and not at else FLOAT32):
            return None
        if (
            type(x) is Deferred
            and x._array is None
            and x.shape == shape
            and operations + x._operations <= MAX_OPERATIONS
            and (pending is None or x._pending is None or x._pending is pending)
            and all(map(is_, leaves, x._leaves))
        ):
            nodes[at], leaves = x._node, [*leaves, *x._leaves[len(leaves) :]]
            pending, operations = pending or x._pending, operations + x._operations
    for at, x in ((at, x) for at, x in enumerate(operands) if at not in nodes):
        if (array := np.asarray(x)).size == 1 and array.dtype != BOOL:
            if 0 < abs(number := float(array.item())) < LEAST_NORMAL:
                return None
            nodes[at] = _leaf("NUMBER", expressions.bits(number))
            continue
        place = next((n for n, each in enumerate(leaves) if each is array), len(leaves))
        nodes[at], leaves[place : place + 1] = _leaf("ARRAY", place), [array]
        if array.dtype == BOOL:  # a mask has all of its bits set, or none
            nodes[at] = _node(FORMULAS["GT"], nodes[at], _leaf("NUMBER", 0))
    node = _node(formula, *map(nodes.__getitem__, range(len(operands))))
    if epilogues.steps_of(node) is None:
        return combined(formula, list(map(computed, operands)), dtype, has_mask)
    return Deferred(shape, dtype, node, leaves, pending, operations)


# Equal expressions are one object, so that what has been worked out for one serves the next.
@lru_cache(MAX_REMEMBERED)
def _node(formula: Callable[..., Node], *operands: Node) -> Node:
    return formula(*operands)


@lru_cache(MAX_REMEMBERED)
def _leaf(kind: str, index: int = 0) -> Node:
    return _FIRST if (kind, index) == ("ARRAY", 0) else Node(kind, index=index)


_broadcast = lru_cache(MAX_REMEMBERED)(np.broadcast_shapes)
_START, _FIRST, _TO_FLOAT = Node("START"), Node("ARRAY"), partial(Node, "TO_FLOAT")


def _dtype(x: Any) -> Any:
    return getattr(x, "dtype", object)
