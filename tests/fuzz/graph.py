"""A program as a graph of nodes, each with its StableHLO text and the value that NumPy gives it.

Floats only ever hold numbers that every order of evaluation computes exactly, so results are
compared for equality. A node that would round raises `Unsuitable`, and is not used.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from pjrtctx._types.dtypes import BY_DTYPE

MAX_ELEMENTS = 20_000


class Unsuitable(Exception):
    """The random choices did not make a valid and exact operation."""


@dataclass(eq=False)
class Node:
    value: np.ndarray
    role: str = "operation"  # or argument, weight, constant, or parameter (of a loop's body)
    operands: list["Node"] = field(default_factory=list)
    compute: Callable | None = None
    # Takes a Writer and the operands' names, and gives the name of the result.
    write: Callable | None = None

    @property
    def shape(self):
        return self.value.shape

    @property
    def dtype(self):
        return self.value.dtype

    @property
    def type(self):
        return tensor(self.shape, self.dtype)


def require(condition):
    if not condition:
        raise Unsuitable


def tensor(shape, dtype):
    return f"tensor<{''.join(f'{size}x' for size in shape)}{BY_DTYPE[np.dtype(dtype)].mlir}>"


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def widened(array):
    return array.astype(np.float64 if is_float(array.dtype) else np.int64)


def narrowed(wide, dtype):
    """Integers wrap around, and floats must be exact."""
    narrow = np.asarray(wide).astype(dtype)
    require(not is_float(dtype) or np.array_equal(widened(narrow), wide, equal_nan=True))
    return narrow


def exact_sum(function, dtype, *operands):
    """`function` adds up its operands' elements or their products, in any order."""
    wide = list(map(widened, operands))
    if is_float(dtype):
        finite = [abs(np.nan_to_num(each, nan=0, posinf=0, neginf=0)) for each in wide]
        require(not any((each * 16 % 1).any() for each in finite))
        units = np.prod([16 if (each % 1).any() else 1 for each in finite])
        limit = 2.0 ** min(ml_dtypes.finfo(dtype).nmant, 23)
        require(np.max(function(*finite), initial=0) * units <= limit)
    return narrowed(function(*wide), dtype)


def operation(name, operands, compute, attributes="", region=None):
    """`region` names a binary operation on scalars, which the operation applies."""
    value = np.asarray(compute(*(each.value for each in operands)))
    require(value.size <= MAX_ELEMENTS and value.ndim <= 5)
    scalar = tensor((), value.dtype)
    types = ", ".join(each.type for each in operands)

    def write(writer, *names):
        body = ""
        if region:
            a, b, c = (writer.fresh() for _ in range(3))
            body = (
                f"({{ ^bb0({a}: {scalar}, {b}: {scalar}): "
                f"{c} = stablehlo.{region} {a}, {b} : {scalar} stablehlo.return {c} : {scalar} }}) "
            )
        call = f'"stablehlo.{name}"({", ".join(names)}) {body}{{{attributes}}}'
        return writer.assign(f"{call} : ({types}) -> {tensor(value.shape, value.dtype)}")

    return Node(value, "operation", list(operands), compute, write)


def in_order(results, known=()):
    """The nodes that `results` need, each after its operands."""
    seen, order = set(known), []

    def visit(node):
        if node not in seen:
            seen.add(node)
            for operand in node.operands:
                visit(operand)
            order.append(node)

    for result in results:
        visit(result)
    return order


def evaluate(result, values):
    """The value of `result` when some nodes have other `values`."""
    values = dict(values)
    for node in in_order([result], values):
        operands = [values[each] for each in node.operands]
        values[node] = np.asarray(node.compute(*operands)) if node.compute else node.value
    return values[result]


class Writer:
    def __init__(self):
        self.lines, self._numbers = [], itertools.count()

    def fresh(self):
        return f"%v{next(self._numbers)}"

    def assign(self, text):
        self.lines.append(f"{(name := self.fresh())} = {text}")
        return name

    def write(self, results, names):
        """Writes what `results` need, beyond the nodes that have `names`, and gives their names."""
        names = dict(names)
        for node in in_order(results, names):
            if node.role == "constant":
                names[node] = self.assign(f"stablehlo.constant {_dense(node.value)} : {node.type}")
            else:
                names[node] = node.write(self, *(names[each] for each in node.operands))
        return [names[result] for result in results]


def _dense(array):
    def literal(item):
        if isinstance(item, list):
            return f"[{', '.join(map(literal, item))}]"
        if is_float(array.dtype) and not np.isfinite(item):
            bits = np.array(item, array.dtype).view(f"u{array.dtype.itemsize}")
            return f"0x{int(bits):X}"
        return (
            f"{item:.17e}" if isinstance(item, float) and "e" in repr(item) else str(item).lower()
        )

    items = (array if array.dtype == bool else widened(array)).tolist()
    return f"dense<{literal(items) if array.size else ''}>"


@dataclass
class Case:
    """What a run needs. The program takes the weights first."""

    text: str
    weights: list[np.ndarray]
    arguments: list[np.ndarray]
    expected: list[np.ndarray]
    tolerance: float = 0  # as a share of the largest finite result


def case(results):
    nodes, writer = in_order(results), Writer()
    weights, arguments = ([n for n in nodes if n.role == role] for role in ("weight", "argument"))
    names = {node: writer.fresh() for node in (*weights, *arguments)}
    returned, types = writer.write(results, names), ", ".join(each.type for each in results)
    inputs = ", ".join(f"{name}: {node.type}" for node, name in names.items())
    lines = [*writer.lines, f"return {', '.join(returned)} : {types}"]
    text = "\n  ".join([f"func.func @main({inputs}) -> ({types}) {{", *lines]) + "\n}\n"
    return Case(text, *([node.value for node in each] for each in (weights, arguments, results)))
