"""An epilogue as a graph of the operations in epilogue.h, and the steps that evaluate it."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np

from pjrtctx._kernels.native import Fields

SLOTS = 12  # epilogue.h has the same number
SIGN_BIT = 0x8000_0000

# What an operation is called when its operands change places.
_REVERSED = {
    **{name: name for name in ("ADD", "MULTIPLY", "ROUNDED_ADD", "MAXIMUM", "MINIMUM", "EQUAL")},
    **{"AND": "AND", "OR": "OR", "XOR": "XOR", "AND_NOT": "CLEAR"},
    **{"SUBTRACT": "SUBTRACT_FROM", "DIVIDE": "DIVIDE_INTO"},
    **{"LESS": "GREATER", "LESS_EQUAL": "GREATER_EQUAL"},
}
_BOUNDS = {"MAXIMUM": "AT_LEAST", "MINIMUM": "AT_MOST"}  # which are quicker


class Node:
    """An operation, or a leaf: the kernel's own result (START), a NUMBER or an ARRAY."""

    __match_args__ = ("operation", "operands")

    def __init__(self, operation: str, *operands: "Node", index: int = 0) -> None:
        self.operation, self.operands, self.index = operation, operands, index

    @property
    def number(self) -> float | None:
        is_number = self.operation == "NUMBER"
        return float(np.uint32(self.index).view(np.float32)) if is_number else None


def bits(value: float | np.float32) -> int:
    return int(np.float32(value).view(np.uint32))


def number(value: float) -> Node:
    return Node("NUMBER", index=bits(value))


def _commutative(operation: str, a: Node, b: Node) -> Node:
    """Puts a number last, so that the patterns below have fewer forms."""
    return Node(operation, b, a) if a.number is not None else Node(operation, a, b)


def _maximum(a: Node, b: Node) -> Node:
    match node := _commutative("MAXIMUM", a, b):
        case Node(_, (x, Node("NUMBER", index=0))):
            return Node("RELU", x)
    return node


def _divide(a: Node, b: Node) -> Node:
    match b:
        case Node("ADD", (Node("EXPONENTIAL", (Node("XOR", (x, _)),)), Node(number=1))):
            return Node("LOGISTIC", x) if a.number == 1 else _multiply(a, Node("LOGISTIC", x))
        case Node(number=float(divisor)) if 1e-30 < abs(divisor) < 1e30:  # as XLA does
            return _multiply(a, number(1 / divisor))
    return Node("DIVIDE", a, b)


def _multiply(a: Node, b: Node) -> Node:
    """Recognises the activations that have a step of their own: `x` times a gate made from `x`."""
    node = _commutative("MULTIPLY", a, b)
    scale, factors = _factors(node)
    for x, gate in (factors, factors[::-1]) if len(factors) == 2 else ():
        match gate:
            case Node("LOGISTIC", (inner,)) if inner is x and scale == 1:
                return Node("SILU", x)
            case Node("ADD", (Node("ERF", (inner,)), Node(number=1))) if scale == 0.5:
                if _is_multiple(inner, x, math.sqrt(0.5)):
                    return Node("GELU", x)
            case Node("MINIMUM", (Node("RELU", (Node("ADD", (inner, shift)),)), limit)):
                top = limit.number or math.nan
                is_gate = shift.number == top / 2 and _is_multiple(inner, x, top / 6)
                if is_gate and top > 0 and _is_near(scale * top, 1):
                    return Node("HARD_SWISH", x)
    return node


def _factors(node: Node, depth: int = 2) -> tuple[float, list[Node]]:
    if node.number is not None:
        return node.number, []
    if node.operation != "MULTIPLY" or not depth:
        return 1, [node]
    (a, first), (b, second) = (_factors(each, depth - 1) for each in node.operands)
    return a * b, first + second


def _is_multiple(node: Node, x: Node, wanted: float) -> bool:
    scale, factors = (1.0, [x]) if node is x else _factors(node, depth=1)
    return factors == [x] and _is_near(scale, wanted)


def _is_near(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=2e-7)  # the rounding of a float32 constant


def _saturated(operation: str, low: int, high: int, x: Node) -> Node:
    """Converts to the values of a byte. That clamps, so a clamp before it may be of no use."""
    match x:
        case Node("MINIMUM", (inner, Node(number=float(limit)))) if limit >= high:
            return _saturated(operation, low, high, inner)
        case Node("MAXIMUM", (inner, Node(number=float(limit)))) if limit <= low:
            return _saturated(operation, low, high, inner)
        case Node("RELU", (inner,)) if not low:
            return _saturated(operation, low, high, inner)
        case Node("ROUND", (inner,)) if not low:
            return Node("QUANTIZE", inner, number(0))
        case Node("ADD" | "ROUNDED_ADD", (Node("ROUND", (inner,)), zero)) if not low:
            if zero.number in range(256):
                return Node("QUANTIZE", inner, zero)
    return Node(operation, x)


_add, _minimum = partial(_commutative, "ADD"), partial(_commutative, "MINIMUM")

# By the name of the StableHLO operation, of the type that it converts to, or of the direction of a
# comparison, which gives a bit mask.
FORMULAS: dict[str, Callable[..., Node]] = {
    "add": _add,
    "subtract": partial(Node, "SUBTRACT"),
    "multiply": _multiply,
    "divide": _divide,
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": lambda low, x, high: _minimum(_maximum(x, low), high),
    "negate": lambda x: Node("XOR", x, Node("NUMBER", index=SIGN_BIT)),
    "abs": lambda x: Node("AND", x, Node("NUMBER", index=SIGN_BIT - 1)),
    "sqrt": partial(Node, "SQRT"),
    "rsqrt": lambda x: Node("DIVIDE", number(1), Node("SQRT", x)),
    "exponential": partial(Node, "EXPONENTIAL"),
    "tanh": partial(Node, "TANH"),
    "logistic": partial(Node, "LOGISTIC"),
    "round_nearest_even": partial(Node, "ROUND"),
    "int8": partial(_saturated, "TO_INT8", -128, 127),
    "uint8": partial(_saturated, "TO_UINT8", 0, 255),
    "chlo.erf": partial(Node, "ERF"),
    "select": lambda mask, a, b: Node("OR", Node("AND", a, mask), Node("AND_NOT", b, mask)),
    "LT": partial(Node, "LESS"),
    "LE": partial(Node, "LESS_EQUAL"),
    "GT": lambda a, b: Node("LESS", b, a),
    "GE": lambda a, b: Node("LESS_EQUAL", b, a),
    "EQ": partial(Node, "EQUAL"),
}


def steps(result: Node, fuses: bool = True) -> list[Fields] | None:
    """Returns the steps that leave `result` in the accumulator, or None if slots run out."""
    order = _in_order(result, {})
    uses = Counter(operand for node in order for operand in node.operands)
    slots: dict[Node, int] = {}
    found: list[Fields] = []

    def step(operation: str, operand: Node | None = None) -> None:
        source, index = (operand.operation, operand.index) if operand else ("NOTHING", 0)
        if operand in slots:
            source, index = "SLOT", slots[operand]
        found.append({"operation": operation, "source": source, "index": index})

    held = next((node for node in order if node.operation == "START"), Node("START"))
    for node in (node for node in order if node.operands):
        operation, (first, *rest) = node.operation, node.operands
        if rest == [held] and first is not held:
            operation, first, rest = _REVERSED[operation], held, [first]
        if is_saved := uses[held] > (first is held):
            if not (free := set(range(SLOTS)) - {slots[n] for n in slots if uses[n]}):
                return None
            slots[held] = min(free)
            found.append({"operation": "SAVE", "source": "NOTHING", "index": slots[held]})
        if first is not held:
            step("LOAD", first)
        if operation in _BOUNDS and abs(rest[0].number or 0) > 0:  # no NaN, and no sign of zero
            operation = _BOUNDS[operation]
        follows_product = bool(found) and found[-1]["operation"] == "MULTIPLY" and not is_saved
        if fuses and operation == "ADD" and follows_product and rest[0].number is not None:
            found[-1] |= {"operation": "MULTIPLY_ADD", "addend": rest[0].index}
        else:
            step(operation.removeprefix("ROUNDED_"), *rest)  # which is an ADD that is never fused
        uses.subtract(node.operands)
        held = node
    if result.operation == "ARRAY":
        step("LOAD", result)
    return found


def _in_order(node: Node, seen: dict[Node, None]) -> dict[Node, None]:
    if node not in seen:
        for operand in node.operands:
            _in_order(operand, seen)
        seen[node] = None
    return seen
