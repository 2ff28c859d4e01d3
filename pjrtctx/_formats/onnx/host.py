"""The nodes that run on the host, and the Python forms of the values that XLA has no type for.

As in ONNX Runtime, text is an array of `str` objects, a sequence is a list, a map is a dict, and an
empty optional is None.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from pjrtctx._formats.onnx import lookups, text
from pjrtctx._formats.onnx.element_types import DTYPES
from pjrtctx._formats.onnx.source import OnnxSource
from pjrtctx._formats.onnx.steps import Step
from pjrtctx._runtime import arguments
from pjrtctx._types.errors import ArgumentError
from pjrtctx._types.spec import TensorSpec
from pjrtctx._weights.store import Weight

Function = Callable[..., Sequence[Any]]

_NAMES = {"float": "float32", "double": "float64", "string": "object"}


_seeds = [np.random.SeedSequence()]


def seed(number: int) -> None:
    """Sets where the random operators without a seed of their own get theirs."""
    _seeds[0] = np.random.SeedSequence(number % 2**64)


def given(value: Any, declared: str, spec: TensorSpec) -> Any:
    """Returns an argument as the steps take it. `declared` is such as "seq(tensor(int64))"."""
    what = f"argument {spec.name!r}"
    kind, _, inner = declared[:-1].partition("(")
    if kind == "optional":
        return None if value is None else given(value, inner, spec)
    if kind == "seq" and isinstance(value, list | tuple):
        return [given(each, inner, spec) for each in value]
    if kind == "map" and isinstance(value, Mapping):
        found, item = lookups.Map(value), inner.partition("tensor(")[2].rstrip(")")
        found.dtype = np.dtype(_NAMES.get(item, item))
        return found
    if declared == "tensor(string)":
        array = np.asarray(value, object)
        if not arguments.fits(array.shape, spec):
            raise ArgumentError(
                f"{what} must have the shape {list(spec.shape)}, not {list(array.shape)}"
            )
        items = [each.decode() if isinstance(each, bytes) else each for each in array.flat]
        if all(isinstance(each, str) for each in items):
            return np.array(list(map(str, items)), object).reshape(array.shape)
    elif kind == "tensor":
        array = arguments.host_array(value, what)
        if array.dtype.name == _NAMES.get(inner, inner):
            return array
    raise ArgumentError(f"{what} must be {declared}, not {value!r:.60}")


def empty(dtype: str, shape: Sequence[int | str]) -> Any:
    """Returns the scan output of a loop that never ran."""
    return np.zeros([0, *(n if isinstance(n, int) else 0 for n in shape if n != "...")], dtype)


def function(step: Step, graphs: Sequence[OnnxSource], weights: Sequence[Weight]) -> Function:
    """Returns a function from the inputs of a host step to its outputs."""
    by_number = dict(zip(step.weights, weights, strict=True))
    attributes = json.loads(step.attributes, object_hook=partial(_tensor, by_number))
    if step.operator == "RandomKey":
        own_seed = attributes.get("seed")
        start = (
            _seeds[0].spawn(1)[0] if own_seed is None else int(np.float64(own_seed).view(np.uint64))
        )
        draws = np.random.default_rng(start)
        return lambda: [draws.integers(2**32, size=2, dtype=np.uint32)]
    if step.operator == "Cast":
        return lambda x: [_cast(x, DTYPES.get(attributes["to"], np.dtype(object)))]
    if own := _OWN.get(step.operator):
        return lambda *inputs: [own(*inputs, **attributes)]
    if make := text.OPERATORS.get(step.operator) or lookups.OPERATORS.get(step.operator):
        made = make(**attributes)
        return lambda *inputs: y if isinstance(y := made(*inputs), tuple) else [y]
    return partial(_by_reference, cache(partial(_evaluator, graphs[0].skeleton)), step.inputs)


def _tensor(weights: Mapping[int, Weight], fields: dict[str, Any]) -> Any:
    if (number := fields.get("number of a weight")) is not None:
        return np.array(weights[number].values().read())
    is_tensor = fields.keys() == {"dtype", "shape", "items"}
    return (
        np.array(fields["items"], fields["dtype"]).reshape(fields["shape"]) if is_tensor else fields
    )


def _evaluator(graph: bytes) -> Any:
    import onnx.reference

    return onnx.reference.ReferenceEvaluator(onnx.ModelProto.FromString(graph))


def _by_reference(evaluator: Callable[[], Any], names: Sequence[str], *inputs: Any) -> list[Any]:
    feed = {name: value for name, value in zip(names, inputs, strict=True) if name}
    results = evaluator().run(None, feed)
    is_text = (isinstance(y, np.ndarray) and y.dtype.kind == "U" for y in results)
    return [y.astype(object) if each else y for y, each in zip(results, is_text, strict=True)]


def _cast(x: Any, dtype: Any) -> Any:
    return text.as_text(x) if dtype.hasobject else text.as_numbers(x, dtype)


def _place(sequence: list[Any], position: Any, room: int = 0) -> int:
    if not -len(sequence) <= (at := int(position.item())) < len(sequence) + room:
        raise ValueError(f"the position {at} is outside a sequence of {len(sequence)}")
    return at + len(sequence) if at < 0 else at


def _inserted(sequence: list[Any], tensor: Any, position: Any = None) -> list[Any]:
    at = len(sequence) if position is None else _place(sequence, position, 1)
    return [*sequence[:at], tensor, *sequence[at:]]


def _erased(sequence: list[Any], position: Any = None) -> list[Any]:
    at = _place(sequence, np.array(-1) if position is None else position)
    return sequence[:at] + sequence[at + 1 :]


def _split(x: Any, split: Any = None, *, axis: int = 0, keepdims: int = 1) -> list[Any]:
    if split is not None and split.ndim:
        if split.sum() != x.shape[axis]:
            raise ValueError(f"the parts {split.tolist()} do not add up to {x.shape[axis]}")
        return np.split(x, np.cumsum(split)[:-1], axis)
    step = 1 if split is None else split.item()
    parts = np.split(x, range(step, x.shape[axis], step), axis) if x.shape[axis] else []
    return [each if keepdims or split is not None else each.squeeze(axis) for each in parts]


def _element(value: Any) -> Any:
    if value is None:
        raise ValueError("the optional is empty")
    return value


def _zipped(x: Any, *, classlabels_strings: Any = None, classlabels_int64s: Any = None) -> Any:
    labels = classlabels_strings or classlabels_int64s
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]


_OWN: dict[str, Callable[..., Any]] = {
    "ArrayFeatureExtractor": lambda x, indices: np.atleast_2d(x)[..., indices.ravel()],
    "CastLike": lambda x, like, **_: _cast(x, like.dtype),
    "ConcatFromSequence": lambda sequence, *, axis, new_axis=0: (
        np.stack(sequence, axis) if new_axis else np.concatenate(sequence, axis)
    ),
    "Constant": lambda *, value: value,
    "Gather": lambda x, indices, *, axis=0: np.asarray(np.take(x, indices, axis), x.dtype),
    "Identity": lambda value: value,
    "Optional": lambda value=None, *, type=None: value,
    "OptionalGetElement": _element,
    "OptionalHasElement": lambda value=None: np.array(value is not None),
    "SequenceAt": lambda sequence, position: sequence[_place(sequence, position)],
    "SequenceConstruct": lambda *tensors: list(tensors),
    "SequenceEmpty": lambda *, dtype=1: [],
    "SequenceErase": _erased,
    "SequenceInsert": _inserted,
    "SequenceLength": lambda sequence: np.array(len(sequence), np.int64),
    "SplitToSequence": _split,
    "ZipMap": _zipped,
}
