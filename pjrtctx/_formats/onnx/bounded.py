"""Carries a size that depends on data through the operators that follow it.

Most operators treat each row along the bounded axis on its own. They run on the padded array, and
the axis is found again in their results. The others need a rule here, or are refused.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from pjrtctx._formats.onnx.operators.reductions import IDENTITIES
from pjrtctx._formats.onnx.operators.table import Operator
from pjrtctx._formats.onnx.values import (
    Bounded,
    Count,
    Value,
    has_counts,
    integers,
    is_known,
    settled,
)

if TYPE_CHECKING:
    from pjrtctx._formats.onnx.translator import Context

Call = Callable[..., tuple[Value, ...]]

_MOVE_COUNTS = ("Gather", "Slice", "Concat", "Squeeze", "Unsqueeze", "Identity", "Split")
_TAKE_COUNTS = ("Reshape", "Expand", "ConstantOfShape")
# These are right on a padded array whenever the bounded axis comes out as it went in.
_KEEP_ROWS = (
    *(*_MOVE_COUNTS, *_TAKE_COUNTS, "Transpose", "Flatten", "Tile", "ArgMax", "ArgMin"),
    *("MatMul", "Gemm", "GatherND", "GatherElements", "RoiAlign", "OneHot"),
)
_ALONG_AN_AXIS = {"Softmax": -1, "LogSoftmax": -1, "TopK": -1, "CumSum": None}
_BY_BATCH = (
    "Conv",
    "ConvTranspose",
    "MaxPool",
    "AveragePool",
    "GlobalAveragePool",
    "BatchNormalization",
)
_PROBE = 1009  # by which the bound is changed, to see which axis of a result follows it


def apply(
    operator: Operator,
    call: Call,
    inputs: list[Value],
    attributes: dict[str, Any],
    context: "Context",
) -> Sequence[Value]:
    name = operator.name
    if name == "Identity" or (name == "Cast" and has_counts(inputs[0]) and attributes["to"] == 7):
        return inputs
    moved = inputs if name == "Concat" else inputs[:1]
    if name in _MOVE_COUNTS and all(map(is_known, inputs)) and any(map(has_counts, moved)):
        shapes = [np.asarray(each, object) for each in call(*inputs)]
        return [each if _bounds(each) else settled(each) for each in shapes]
    inputs = [
        each if name in _TAKE_COUNTS and each is inputs[-1] else settled(each) for each in inputs
    ]
    if not any(map(_bounds, inputs)):
        return call(*inputs)
    if (rule := _RULES.get(name)) and (results := rule(call, inputs, attributes, context)):
        return results
    if name in IDENTITIES and (results := _reduction(name, call, inputs, attributes)):
        return results
    if _keeps_rows(operator, inputs, attributes) and (
        results := _by_rows(name, call, inputs, context)
    ):
        return results
    raise ValueError(
        "it mixes the elements of an axis whose size depends on data. Cut the model before this "
        "node with onnx.utils.extract_model, and do the rest in NumPy"
    )


def _bounds(value: Value) -> list[Count]:
    if isinstance(value, Bounded):
        return [Count(value.shape[value.axis], value.count)]
    return [each for each in value.flat if isinstance(each, Count)] if has_counts(value) else []


def _keeps_rows(operator: Operator, inputs: list[Value], attributes: dict[str, Any]) -> bool:
    name, first = operator.name, inputs[0]
    if name in _BY_BATCH:
        return isinstance(first, Bounded) and first.axis == 0
    if name in _ALONG_AN_AXIS and isinstance(first, Bounded):
        axis = integers(inputs[1])[0] if name == "CumSum" else attributes.get("axis", -1)
        return bool(axis % len(first.shape) > first.axis)
    if name == "GatherElements" and isinstance(first, Bounded):
        return bool(attributes.get("axis", 0) % len(first.shape) != first.axis)
    if name == "GatherND" and isinstance(first, Bounded):
        return bool(first.axis >= inputs[1].shape[-1] + attributes.get("batch_dims", 0))
    return operator.is_elementwise or name in _KEEP_ROWS or name.startswith("Reduce")


def _by_rows(name: str, call: Call, inputs: list[Value], context: "Context") -> list[Value] | None:
    counts = [count for each in inputs for count in _bounds(each)]
    bound, count = min(each.bound for each in counts), counts[0].value
    for other in counts:
        if other.value is not count:
            context.require(other.value == count, "its inputs have different sizes")

    def run(rows: int) -> tuple[Value, ...]:
        return call(
            *(
                _with_rows(each, rows, is_index=_is_index(name, at))
                for at, each in enumerate(inputs)
            )
        )

    try:
        checks = len(context.translator.checks)
        _, longer = jax.eval_shape(lambda: context.nested(np.int32(0), run, bound + _PROBE))
        del context.translator.checks[checks:]
    except (TypeError, ValueError):  # it pairs the bounded axis with one of a fixed size
        return None
    results = []
    for result, probe in zip(run(bound), longer, strict=True):
        axes = [axis for axis, size in enumerate(result.shape) if size != probe.shape[axis]]
        if len(result.shape) != len(probe.shape) or len(axes) != 1:
            return None
        factor, rest = divmod(probe.shape[axes[0]], bound + _PROBE)
        if rest or result.shape[axes[0]] != factor * bound:
            return None
        if name in ("Reshape", "Flatten") and isinstance(first := inputs[0], Bounded):
            if math.prod(first.shape[: first.axis]) != math.prod(result.shape[: axes[0]]):
                return None
        elif factor != 1:
            return None
        results.append(
            Bounded(jnp.asarray(result), axes[0], count if factor == 1 else count * factor)
        )
    return results


def _is_index(name: str, position: int) -> bool:
    return position == (2 if name == "RoiAlign" else 1 if name.startswith("Gather") else None)


def _with_rows(value: Value, rows: int, is_index: bool = False) -> Value:
    if has_counts(value):
        return np.array(
            [rows if isinstance(each, Count) else each for each in value.flat], np.int64
        )
    if not isinstance(value, Bounded):
        return value
    widths = [(0, 0, 0)] * len(value.shape)
    widths[value.axis] = 0, rows - value.shape[value.axis], 0
    array = value.filled(0) if is_index else value.array  # the padding must pass range checks
    return jax.lax.pad(array, np.zeros((), value.dtype), widths)


def _shape(
    call: Call, inputs: list[Value], attributes: dict[str, Any], context: "Context"
) -> list[Value]:
    (x,) = inputs
    sizes = np.array(x.shape, object)
    sizes[x.axis] = _bounds(x)[0]
    sizes = sizes[attributes.get("start", 0) : attributes.get("end")]
    return [sizes if _bounds(sizes) else settled(sizes)]


def _size(
    call: Call, inputs: list[Value], attributes: dict[str, Any], context: "Context"
) -> list[Value]:
    (x,) = inputs
    return [x.count.astype(np.int64) * math.prod(x.shape[: x.axis] + x.shape[x.axis + 1 :])]


def _gather(
    call: Call, inputs: list[Value], attributes: dict[str, Any], context: "Context"
) -> Sequence[Value] | None:
    data, indices = inputs
    if not isinstance(data, Bounded) or attributes.get("axis", 0) % len(data.shape) != data.axis:
        return None
    places = indices.array if isinstance(indices, Bounded) else jnp.asarray(indices)
    places = jnp.where(places < 0, places + data.count, places)
    is_padding = ~indices.is_real() if isinstance(indices, Bounded) else False
    context.require(
        ((places >= 0) & (places < data.count)) | is_padding, "an index is out of range"
    )
    if isinstance(indices, Bounded):
        return _by_rows("Gather", call, [data.array, replace(indices, array=places)], context)
    return call(data.array, places)


def _slice(
    call: Call, inputs: list[Value], attributes: dict[str, Any], context: "Context"
) -> list[Value] | None:
    """Takes the first rows, as detectors do to limit the number of their results."""
    x = inputs[0]
    given = dict(zip(("starts", "ends", "axes", "steps"), inputs[1:], strict=False)) | attributes
    given = {
        name: integers(context.known(each)) for name, each in given.items() if each is not None
    }
    axes = [axis % len(x.shape) for axis in given.get("axes", range(len(given["starts"])))]
    if x.axis not in axes:
        return None
    at = axes.index(x.axis)
    if given["starts"][at] or given.get("steps", [1] * len(axes))[at] != 1 or given["ends"][at] < 0:
        raise ValueError("only the first rows of an axis whose size depends on data can be taken")
    (result,) = call(x.array, *inputs[1:])
    return [Bounded(result, x.axis, jnp.minimum(x.count, result.shape[x.axis]))]


def _concat(
    call: Call, inputs: list[Value], attributes: dict[str, Any], context: "Context"
) -> list[Value] | None:
    axis = attributes["axis"] % len(inputs[0].shape)
    if any(isinstance(each, Bounded) and each.axis != axis for each in inputs):
        return None
    (result,), count = call(*(getattr(each, "array", each) for each in inputs)), np.int64(0)
    for each in inputs:
        part = each.array if isinstance(each, Bounded) else each
        result = jax.lax.dynamic_update_slice_in_dim(result, part, count, axis)
        count += each.count if isinstance(each, Bounded) else part.shape[axis]
    return [Bounded(result, axis, count)]


def _suppress(
    call: Call, inputs: list[Value], attributes: dict[str, Any], context: "Context"
) -> Sequence[Value] | None:
    boxes, scores, *limits = inputs
    if (getattr(boxes, "axis", None), getattr(scores, "axis", None)) != (1, 2):
        return None
    context.require(boxes.count == scores.count, "its inputs have different sizes")
    return call(boxes.array, scores.filled(np.nan), *limits)  # a NaN score is never selected


def _nonzero(
    call: Call, inputs: list[Value], attributes: dict[str, Any], context: "Context"
) -> Sequence[Value]:
    return call(inputs[0].filled(0))


def _reduction(
    name: str, call: Call, inputs: list[Value], attributes: dict[str, Any]
) -> Sequence[Value] | None:
    x, axes = inputs[0], attributes.get("axes", inputs[1] if inputs[1:] else None)
    axes = [axis % len(x.shape) for axis in integers(() if axes is None else axes)]
    if x.axis in axes or not (axes or attributes.get("noop_with_empty_axes")):
        return call(x.filled(IDENTITIES[name](x.dtype)), *inputs[1:])
    return None


_RULES: dict[str, Callable[..., Sequence[Value] | None]] = {
    "Shape": _shape,
    "Size": _size,
    "Gather": _gather,
    "Slice": _slice,
    "Concat": _concat,
    "NonMaxSuppression": _suppress,
    "NonZero": _nonzero,
}
