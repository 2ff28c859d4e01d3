"""Computes with float16 and bfloat16 in float32, so that nothing overflows on the way.

On the CPU a result stays in float32 until it is cast or leaves the graph, as in ONNX Runtime. On an
accelerator most are narrowed at once, because that halves the traffic to memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pjrtctx._graph.element_types import DTYPES, FLOAT32
from pjrtctx._graph.graph import Node
from pjrtctx._graph.interpreted.deferred import converted
from pjrtctx._graph.operators.table import Operator
from pjrtctx._graph.values import Value

_NARROW = {np.dtype("float16"), np.dtype("bfloat16")}
_GROWING = ("Pow", "ReduceSum", "ReduceSumSquare", "ReduceL1", "ReduceProd")
# These round only once in any case, and an accelerator's library can add them to a product.
_EPILOGUES = ("Add", "Relu")


@dataclass(frozen=True)
class Widened:
    """A tensor that the graph says is of `dtype`, and that is held in float32."""

    value: Value
    dtype: Any


def is_narrow(value: Value) -> bool:
    return getattr(value, "dtype", None) in _NARROW


def widened(value: Value) -> Value:
    """Returns a narrow float tensor in float32, and anything else as it is."""
    if isinstance(value, Widened):
        return value.value
    return converted(value, FLOAT32) if is_narrow(value) else value


def narrowed(value: Value, dtype: Any = None) -> Value:
    """Returns a tensor in the type that the graph gives it, which is `dtype` if that is known."""
    if not isinstance(value, Widened):
        return value
    with np.errstate(over="ignore"):
        return converted(value.value, value.dtype if dtype is None else dtype)


def held(value: Value) -> Value:
    """Returns a tensor in the type that it is held in."""
    return value.value if isinstance(value, Widened) else value


def in_float32(
    operator: Operator | None,
    node: Node,
    inputs: Sequence[Value],
    apply: Callable[..., Sequence[Value]],
    on_cpu: bool,
) -> Sequence[Value]:
    """Runs a node that has a narrow input."""
    stated = node.attributes.get("to") or node.attributes.get("output_dtype")
    if node.kind == "Cast" and DTYPES.get(stated or 0, object) == inputs[0].dtype:
        return inputs
    results = apply(*_operands(operator, node.kind, inputs, node.opset, on_cpu))
    if stated or (operator and operator.is_structural):
        return results
    results = _labelled(results, inputs)
    if on_cpu or _stays_wide(operator, node, inputs):
        return results
    # A later result, such as a mean or a state, may be float32 by the operator's definition.
    return [*map(narrowed, results[:1]), *results[1:]]


def _operands(
    operator: Operator | None, kind: str, inputs: Sequence[Value], opset: int, on_cpu: bool
) -> list[Value]:
    """Returns a node's inputs in the types that its operator computes with."""
    if kind in ("Shape", "Size", "Cast"):
        return list(map(held, inputs))
    is_open_clip = kind == "Clip" and sum(each is not None for each in inputs) < 3
    if is_open_clip and not isinstance(inputs[0], Widened):  # its type gives the missing bound
        return list(map(narrowed, inputs))
    if kind == "QuantizeLinear" and opset >= 23:  # which divides in its scale's type
        return [held(inputs[0]), *map(narrowed, inputs[1:])]
    if kind == "GroupQueryAttention":  # whose caches are updated in place
        return [narrowed(x) if at in (3, 4) else widened(x) for at, x in enumerate(inputs)]
    if kind in ("Append", "BitCast") or (operator and operator.is_structural):
        return list(map(narrowed, inputs))
    if operator and operator.is_product and not on_cpu:
        is_mixed = not all(each is None or is_narrow(each) for each in inputs)
        return list(map(held if is_mixed else narrowed, inputs))
    stays_narrow = (operator and operator.is_movement) or (kind in _EPILOGUES and not on_cpu)
    if stays_narrow and not any(isinstance(each, Widened) for each in inputs):
        return list(inputs)
    return list(map(widened, inputs))


def _labelled(results: Sequence[Value], inputs: Sequence[Value]) -> list[Value]:
    """Gives the float32 results of a node the type of its first float input, if that is narrow."""
    floats = (x for x in inputs if is_narrow(x) or getattr(x, "dtype", None) == FLOAT32)
    if not is_narrow(first := next(floats, None)):
        return list(results)
    dtype = np.dtype(getattr(first, "dtype", None))
    return [Widened(y, dtype) if getattr(y, "dtype", None) == FLOAT32 else y for y in results]


def _stays_wide(operator: Operator | None, node: Node, inputs: Sequence[Value]) -> bool:
    """Returns whether a node's result must stay in float32 on an accelerator too.

    A norm that is spelled out would overflow between its squares and its root.
    """
    kind = node.kind
    if kind in _GROWING or (kind == "Mul" and node.inputs[0] == node.inputs[1]):
        return True
    is_light = operator and (operator.is_elementwise or operator.is_movement)
    carries_on = (is_light and kind != "Sqrt") or kind.startswith("Reduce")
    return carries_on and any(isinstance(each, Widened) for each in inputs)
