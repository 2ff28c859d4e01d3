"""Checks every axis that a node names, so that no operator lets one wrap around."""

from collections.abc import Mapping, Sequence
from typing import Any

from pjrtctx._formats.onnx.values import Value, integers

_ATTRIBUTES = frozenset(
    ["axis", "axes", "perm", "batch_axis", "time_axis", "gather_axis", "quantize_axis"]
)
_FIRST_TENSOR = {"QLinearConcat": 2}


def check(
    kind: str, inputs: Sequence[Value], attributes: Mapping[str, Any], positions: Sequence[int]
) -> None:
    """`positions` are those of the inputs that hold axes."""
    given = [attributes[name] for name in _ATTRIBUTES.intersection(attributes)]
    given += [inputs[at] for at in positions if at < len(inputs) and inputs[at] is not None]
    if not given or not inputs:
        return
    x = inputs[_FIRST_TENSOR.get(kind, 0)]
    if kind == "Concat":  # which skips empty inputs of another rank
        x = max(inputs, key=lambda each: each.ndim)
    rank = (x[0] if x else None) if isinstance(x, list) else x
    if rank is None or _ignores_axis(kind, inputs):
        return
    for axes in map(integers, given):
        added = len(axes) if kind in ("Unsqueeze", "ExpandDims", "OneHot") else 0
        count = rank.ndim + added + attributes.get("new_axis", 0)
        for axis in axes:
            if not -count <= axis < count + (kind == "Flatten"):
                raise ValueError(f"its axis {axis} is outside a rank of {count}")


def _ignores_axis(kind: str, inputs: Sequence[Value]) -> bool:
    return kind in ("QuantizeLinear", "DequantizeLinear") and inputs[1].size == 1
