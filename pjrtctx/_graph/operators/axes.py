"""Checks every axis that a node names, so that no operator lets one wrap around."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pjrtctx._graph.values import Value, integers

_ATTRIBUTES = ("axis", "axes", "perm", "batch_axis", "time_axis", "gather_axis", "quantize_axis")
_ADDING = ("Unsqueeze", "ExpandDims", "OneHot")


def checker(
    kind: str, attributes: Mapping[str, Any], positions: Sequence[int]
) -> Callable[[Sequence[Value]], None] | None:
    """Returns the check of a node's inputs. `positions` are those of the inputs that hold axes."""
    listed = (attributes[name] for name in _ATTRIBUTES if name in attributes)
    stated = [axis for each in listed for axis in (each if isinstance(each, list) else [each])]

    def check(inputs: Sequence[Value]) -> None:
        axes = stated
        for at in positions:
            if at < len(inputs) and inputs[at] is not None:
                axes = integers(inputs[at])
        if axes and (rank := _rank(kind, inputs)) is not None:
            rank += len(axes) * (kind in _ADDING) + attributes.get("new_axis", 0)
            if min(axes) < -rank or max(axes) >= rank + (kind == "Flatten"):
                raise ValueError(f"an axis of {axes} is outside a rank of {rank}")

    return check if stated or positions else None


def _rank(kind: str, inputs: Sequence[Value]) -> Any:
    """Returns None if the axes mean nothing."""
    if kind in ("QuantizeLinear", "DequantizeLinear") and inputs[1].size == 1:
        return None
    if kind == "Concat":  # which skips empty inputs of another rank
        return max([each.ndim for each in inputs])
    x = inputs[2 if kind == "QLinearConcat" else 0]
    return (x[0].ndim if x else None) if isinstance(x, list) else x.ndim
