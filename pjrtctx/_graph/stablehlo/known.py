"""Works out the whole numbers that a module computes from sizes, where a shape needs them.

That arithmetic also stays in the program, so a size that is only used as data costs no guard.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.mlir import Operation, Value
from pjrtctx._compiler.ir.patterns import Op
from pjrtctx._graph.values import Unknown
from pjrtctx._graph.varying import sizes, symbolic
from pjrtctx._graph.varying.sizes import Dim

MAX_ELEMENTS = 256

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": symbolic.divided,
    "remainder": lambda a, b: abs(a) % abs(b) * (1 if a >= 0 else -1),
    "negate": operator.neg,
    "abs": abs,
    "sign": lambda a: (a > 0) - (a < 0),
    "maximum": sizes.maximum,
    "minimum": sizes.minimum,
    "clamp": lambda low, x, high: sizes.minimum(sizes.maximum(x, low), high),
    "select": lambda condition, a, b: a if condition else b,
}
_OF_TRUTHS: dict[str, Callable[..., Any]] = {
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.not_},
    "select": _FUNCTIONS["select"],
}

# How JAX rounds down. Taken apart, these would leave a guard on each remainder.
_REST = Op("remainder", "a", "b", name="rest")
_FLOORED = Op(
    "select",
    Op("and", Op("compare", Op("sign", "a"), Op("sign", "b"), name="signs"), "inexact"),
    Op("subtract", Op("divide", "a", "b", name="truncated"), "one"),
    "truncated",
)
_MODULO = Op(
    "select",
    Op("and", Op("compare", "negative", "divisor_negative", name="signs"), "inexact"),
    Op("add", _REST, "b"),
    "rest",
)


class Known:
    def __init__(self, shape_of: Callable[[Value], tuple[Dim, ...]]) -> None:
        self._shape_of, self._found = shape_of, dict[Value, Any]()

    def __call__(self, value: Value) -> Any:
        """Returns a NumPy array of objects, which are ints, bools and Sizes, or raises Unknown."""
        if value not in self._found:
            op, type = mlir.producer(value), value.type
            is_whole = arrays.has_type(value, "i1", "i32", "i64") and type.has_static_shape
            if op is None or not is_whole or math.prod(type.shape) > MAX_ELEMENTS:
                raise Unknown
            self._found[value] = np.asarray(self._worked_out(op, value), object).reshape(type.shape)
        return self._found[value]

    def _worked_out(self, op: Operation, value: Value) -> Any:
        name, operands = op.name.removeprefix("stablehlo."), list(op.operands)
        is_truth = arrays.has_type(value, "i1")
        match name:
            case "constant":
                return list(op.attributes["value"])
            case "get_dimension_size":
                return [self._shape_of(operands[0])[op.attributes["dimension"].value]]
            case "optimization_barrier":
                return self(operands[value.result_number])
            case "reshape":
                return self(operands[0])
            case "convert":
                return self._each(bool if is_truth else lambda x: x * 1, *operands)
            case "compare":
                return self._each(getattr(operator, mlir.direction(op).lower()), *operands)
            case "concatenate":
                return np.concatenate(list(map(self, operands)), op.attributes["dimension"].value)
            case "slice":
                ends = (arrays.listed(op, n) for n in ("start_indices", "limit_indices", "strides"))
                return self(operands[0])[(*map(slice, *ends), ...)]
            case "broadcast_in_dim":
                places, x = arrays.listed(op, "broadcast_dimensions"), self(operands[0])
                added = [axis for axis in range(value.type.rank) if axis not in places]
                spread = np.expand_dims(x.transpose(np.argsort(places)), added)
                return np.broadcast_to(spread, value.type.shape)
            case "select" if rounding := _rounding_down(value):
                return self._each(*rounding)
        if (function := (_OF_TRUTHS if is_truth else _FUNCTIONS).get(name)) is None:
            raise Unknown
        return self._each(function, *operands)

    def _each(self, function: Callable[..., Any], *operands: Value) -> list[Any]:
        columns = np.broadcast_arrays(*map(self, operands))
        return list(map(function, *(each.ravel().tolist() for each in columns)))


def _rounding_down(value: Value) -> tuple[Callable[..., Any], Value, Value] | None:
    """Recognises `a // b` and `a % b`."""
    if (found := _FLOORED.match(value)) and arrays.splat(found["one"]) == 1:
        function, tests = operator.floordiv, []
    elif found := _MODULO.match(value):
        function = operator.mod
        tests = [
            (found["negative"], "LT", found["rest"]),
            (found["divisor_negative"], "LT", found["b"]),
        ]
    else:
        return None
    if not (rest := Op("compare", _REST).match(found["inexact"], found)):
        return None
    tests.append((found["inexact"], "NE", rest["rest"]))
    is_right = mlir.direction(found["signs"].owner) == "NE" and all(_is_test(*x) for x in tests)
    return (function, found["a"], found["b"]) if is_right else None


def _is_test(condition: Value, direction: str, x: Value) -> bool:
    """Returns whether a condition compares `x` with 0 in this direction."""
    test = mlir.producer(condition, "stablehlo.compare")
    if test is None or test.operands[0] != x:
        return False
    return mlir.direction(test) == direction and arrays.splat(test.operands[1]) == 0
