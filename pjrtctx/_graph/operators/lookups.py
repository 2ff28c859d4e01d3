"""The operators that look up keys, and those on maps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pjrtctx._graph.interface import jnp
from pjrtctx._graph.operators.table import ML, operator, prepared

Function = Callable[[Any], Any]

_DTYPES = {"strings": object, "int64s": np.int64, "floats": np.float32}
_DEFAULTS = {"O": ("string", "_Unused"), "i": ("int64", -1), "f": ("float", -0.0)}


class Map(dict[Any, Any]):
    """A map that a caller gave, with the type that the model declares for its values."""

    dtype: Any


def listed(attributes: Mapping[str, Any], prefix: str) -> Any:
    """Returns the array that one of several attributes, such as `keys_strings`, holds."""
    for suffix, dtype in _DTYPES.items():
        if f"{prefix}_{suffix}" in attributes:
            return np.array(attributes[f"{prefix}_{suffix}"], dtype)
    return attributes[f"{prefix}_tensor"]


def label_default(attributes: Mapping[str, Any], dtype: Any) -> Any:
    if "default_tensor" in attributes:
        return attributes["default_tensor"].item()
    name, default = _DEFAULTS[dtype.kind]
    return attributes.get(f"default_{name}", default)


def finder(keys: Any) -> Function:
    """Returns a function that gives each element's first place among the keys, or -1."""
    if keys.dtype.hasobject:
        table = {key: at for at, key in reversed([*enumerate(keys)])}
        return lambda x: np.array([table.get(key, -1) for key in x.flat], int).reshape(x.shape)
    ordered, places = np.unique(keys, return_index=True)

    def find(x: Any) -> Any:
        near = jnp.take(ordered, at := jnp.searchsorted(ordered, x), 0)
        return jnp.where((near == x) | ((near != near) & (x != x)), jnp.take(places, at, 0), -1)

    return find


def mapping(keys: Any, values: Any, default: Any) -> Function:
    find, choices = finder(keys), np.append(np.array([default], values.dtype), values)
    return lambda x: jnp.take(choices, find(x) + 1, 0)


def _either_way(
    texts: Sequence[str], numbers: Sequence[int], attributes: Mapping[str, Any]
) -> Function:
    forth, back = (
        mapping(keys, values, label_default(attributes, values.dtype))
        for keys, values in (
            (np.array(texts, object), np.array(numbers, np.int64)),
            (np.array(numbers, np.int64), np.array(texts, object)),
        )
    )
    return lambda x: forth(x) if x.dtype == object else back(x)


@prepared("LabelEncoder", ML)
def _label_encoder(**attributes: Any) -> Function:
    if classes := attributes.get("classes_strings"):
        return _either_way(classes, range(len(classes)), attributes)
    keys, values = listed(attributes, "keys"), listed(attributes, "values")
    return mapping(keys, values, label_default(attributes, values.dtype))


@prepared("CategoryMapper", ML)
def _category_mapper(**attributes: Any) -> Function:
    return _either_way(attributes["cats_strings"], attributes["cats_int64s"], attributes)


@prepared("DictVectorizer", ML)
def _dict_vectorizer(*, string_vocabulary: Any = (), int64_vocabulary: Any = ()) -> Function:
    keys = string_vocabulary or int64_vocabulary
    return lambda x: np.array(
        [[x.get(key, "" if x.dtype == object else 0) for key in keys]], x.dtype
    )


@prepared("CastMap", ML)
def _cast_map(*, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Function:
    dtype = {"TO_FLOAT": np.float32, "TO_INT64": np.int64, "TO_STRING": object}[cast_to]
    convert = (lambda n: n if isinstance(n, str) else f"{n:f}") if dtype is object else float

    def cast(x: Mapping[int, Any]) -> Any:
        keys = sorted(x) if map_form == "DENSE" else range(max_map)
        return np.array([[convert(x.get(key, 0)) for key in keys]]).astype(dtype)

    return cast


@operator("ZipMap", ML)
def zip_map(x: Any, *, classlabels_strings: Any = None, classlabels_int64s: Any = None) -> Any:
    labels = classlabels_strings or classlabels_int64s
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]
