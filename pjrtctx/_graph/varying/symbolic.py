"""Small tensors that hold sizes, such as the result of `Shape`, and the arithmetic on them."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from pjrtctx._compiler.contract import OPERATIONS
from pjrtctx._graph.element_types import DTYPES
from pjrtctx._graph.interface import jnp
from pjrtctx._graph.varying import sizes
from pjrtctx._graph.varying.ledger import NeedsExact
from pjrtctx._graph.varying.sizes import Real, Size

Value = Any

MAX_ELEMENTS = 64
MAX_COMPARED = 8  # each comparison is a guard, so a larger one is left to the program


@dataclass(frozen=True, eq=False)
class Symbolic:
    items: Any  # a NumPy array of objects, which are Python's numbers, Sizes and Reals
    dtype: Any

    shape = property(lambda self: self.items.shape)
    ndim = property(lambda self: self.items.ndim)
    size = property(lambda self: self.items.size)

    def item(self) -> Any:
        return self.items.item()

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise NeedsExact(sizes.sources(self.items.flat))


def tensor(numbers: Sequence[Any], shape: Sequence[int], dtype: Any) -> Value:
    """Returns a NumPy array unless one of the numbers varies."""
    if not sizes.varies(*numbers):
        return np.array(numbers).astype(dtype).reshape(shape)
    items = np.fromiter(numbers, object, len(numbers))
    return Symbolic(items.reshape(shape), np.dtype(dtype))


def traced(value: Value) -> Value:
    """Returns a Symbolic tensor as one that the program computes, and anything else as it is."""
    if not isinstance(value, Symbolic):
        return value
    if value.dtype == np.float64 and any(isinstance(each, Real) for each in value.items.flat):
        raise NeedsExact(sizes.sources(value.items.flat))
    numbers = [jnp.asarray(getattr(n, "value", n), value.dtype) for n in value.items.flat]
    return jnp.stack(numbers).reshape(value.shape)


def objects(value: Value) -> Any:
    return value.items if isinstance(value, Symbolic) else value.astype(object)


def divided(a: Any, b: Any) -> Any:
    """ONNX rounds towards zero."""
    return abs(a) // abs(b) * (1 if (a >= 0) == (b >= 0) else -1)


def _of_floats(operation: str) -> Callable[..., Any]:
    def apply(*numbers: Any) -> Any:
        if sizes.varies(*numbers):
            return sizes.real(operation, *numbers)
        return float(OPERATIONS[operation](*numbers))

    return apply


add, multiply, single = _of_floats("add"), _of_floats("mul"), _of_floats("single")
_WHOLE: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": divided,
    "Mod": operator.mod,
    "Neg": operator.neg,
    "Abs": abs,
    "Min": lambda *numbers: reduce(sizes.minimum, numbers),
    "Max": lambda *numbers: reduce(sizes.maximum, numbers),
}
_FLOAT: dict[str, Callable[..., Any]] = {
    "Add": add,
    "Sub": lambda a, b: add(a, multiply(b, -1.0)),
    "Mul": multiply,
    "Div": _of_floats("truediv"),
    "Neg": lambda a: multiply(a, -1.0),
    "Reciprocal": lambda a: _FLOAT["Div"](1.0, a),
    **{name: _of_floats(name.lower()) for name in ("Floor", "Ceil", "Sqrt")},
    "Min": lambda *numbers: reduce(_of_floats("min"), numbers),
    "Max": lambda *numbers: reduce(_of_floats("max"), numbers),
}
_REDUCED = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMin": "Min", "ReduceMax": "Max"}
_COMPARISONS = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}
# The inputs whose elements these operators only move. None stands for all of them.
MOVED: dict[str, Sequence[int] | None] = {
    **dict.fromkeys(["Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze"], (0,)),
    **dict.fromkeys(["Tile", "Transpose", "Unsqueeze"], (0,)),
    "Concat": None,
    "Where": (1, 2),
}


def moved(
    kind: str, inputs: Sequence[Value], run: Callable[..., Sequence[Value]]
) -> list[Value] | None:
    """Has NumPy move the elements. Returns None if a size would be needed as an index."""
    data = MOVED[kind] or range(len(inputs))
    if any(isinstance(each, Symbolic) for at, each in enumerate(inputs) if at not in data):
        return None
    # NumPy moves their numbers, which keeps it from looking at the sizes themselves.
    pool, given = list[Any](), list(inputs)
    for at in data:
        given[at] = np.arange(inputs[at].size).reshape(inputs[at].shape) + len(pool)
        pool += objects(inputs[at]).ravel().tolist()
    results = run(*given)
    if any(each.size > MAX_ELEMENTS for each in results):
        return None
    dtype = inputs[data[0]].dtype
    return [tensor([pool[at] for at in each.flat], each.shape, dtype) for each in results]


def computed(kind: str, inputs: Sequence[Value], attributes: Mapping[str, Any]) -> Value:
    """Returns the result of an arithmetic operator, or None if the program must compute it."""
    dtype, arrays = inputs[0].dtype, [objects(each) for each in inputs if each is not None]
    functions = _WHOLE if dtype.kind == "i" else _FLOAT if dtype == np.float32 else {}
    if kind in _REDUCED and _REDUCED[kind] in functions and inputs[0].ndim <= 1:
        if attributes.get("noop_with_empty_axes") or not inputs[0].size:
            return None
        if dtype.kind == "f" and kind in ("ReduceSum", "ReduceProd"):  # whose order is open
            return None
        shape = [1] * attributes.get("keepdims", 1) * inputs[0].ndim
        return tensor([reduce(functions[_REDUCED[kind]], arrays[0].flat)], shape, dtype)
    function: Callable[..., Any] | None
    if kind == "Cast":
        dtype = DTYPES.get(attributes["to"])
        function = _conversion(dtype)
    elif kind in _COMPARISONS and dtype.kind == "i":
        function, dtype = _COMPARISONS[kind], np.dtype(bool)
    elif dtype.kind == "i" and dtype.itemsize >= 4 and not attributes.get("fmod"):
        function = _WHOLE.get(kind)
    elif dtype in (np.float32, np.float64) and kind in _FLOAT:
        function = _FLOAT[kind] if dtype == np.float64 else lambda *n: single(_FLOAT[kind](*n))
    else:
        return None
    if function is None or (rows := np.broadcast(*arrays)).size > MAX_ELEMENTS:
        return None
    is_counted = any(sizes.is_counted(each) for array in arrays for each in array.flat)
    if kind in _COMPARISONS and rows.size > MAX_COMPARED:
        return None
    try:
        return tensor([function(*numbers) for numbers in rows], rows.shape, dtype)
    except NeedsExact:
        if is_counted:
            return None
        raise


def _conversion(dtype: Any) -> Callable[[Any], Any] | None:
    def to_whole(number: Any) -> Any:
        if isinstance(number, Real):
            return sizes.rounded("trunc", number)
        if dtype == np.int32 and isinstance(number, Size):
            sizes.require(-(2**31) <= number < 2**31)
        return number if isinstance(number, Size) else int(np.array(number).astype(dtype))

    if dtype in (np.int32, np.int64):
        return to_whole
    if dtype in (np.float32, np.float64):
        return single if dtype == np.float32 else lambda number: multiply(number, 1.0)
    return None
