"""The operators that look up text, or the keys of a map.

Each entry takes a node's attributes, and returns the function that runs it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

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


def _mapping(keys: Sequence[Any], values: Any, default: Any) -> Function:
    table = {"NaN" if key != key else key: at for at, key in reversed([*enumerate(keys)])}
    choices = np.append(values, np.array([default], values.dtype))

    def look_up(x: Any) -> Any:
        found = [table.get("NaN" if key != key else key, -1) for key in x.ravel().tolist()]
        return choices[found].reshape(x.shape)

    return look_up


def _either_way(
    texts: Sequence[str], numbers: Sequence[int], attributes: Mapping[str, Any]
) -> Function:
    forth, back = (
        _mapping(keys, values, label_default(attributes, values.dtype))
        for keys, values in (
            (texts, np.array(numbers, np.int64)),
            (numbers, np.array(texts, object)),
        )
    )
    return lambda x: forth(x) if x.dtype == object else back(x)


def _label_encoder(**attributes: Any) -> Function:
    if classes := attributes.get("classes_strings"):
        return _either_way(classes, range(len(classes)), attributes)
    keys, values = listed(attributes, "keys"), listed(attributes, "values")
    return _mapping(keys.tolist(), values, label_default(attributes, values.dtype))


def _category_mapper(**attributes: Any) -> Function:
    return _either_way(attributes["cats_strings"], attributes["cats_int64s"], attributes)


def _one_hot_encoder(*, cats_strings: Sequence[str], zeros: int = 1) -> Function:
    places = np.arange(len(cats_strings))
    look_up = _mapping(cats_strings, places, -1)

    def encode(x: Any) -> Any:
        if ((found := look_up(x)) < 0).any() and not zeros:
            raise ValueError(f"the category {x[found < 0][0]!r} is unknown")
        return (found[..., None] == places).astype(np.float32)

    return encode


def _dict_vectorizer(*, string_vocabulary: Any = (), int64_vocabulary: Any = ()) -> Function:
    keys = string_vocabulary or int64_vocabulary
    return lambda x: np.array(
        [[x.get(key, "" if x.dtype == object else 0) for key in keys]], x.dtype
    )


def _cast_map(*, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Function:
    dtype = {"TO_FLOAT": np.float32, "TO_INT64": np.int64, "TO_STRING": object}[cast_to]
    convert = (lambda n: n if isinstance(n, str) else f"{n:f}") if dtype is object else float

    def cast(x: Mapping[int, Any]) -> Any:
        keys = sorted(x) if map_form == "DENSE" else range(max_map)
        return np.array([[convert(x.get(key, 0)) for key in keys]]).astype(dtype)

    return cast


OPERATORS: dict[str, Callable[..., Function]] = {
    "CastMap": _cast_map,
    "CategoryMapper": _category_mapper,
    "DictVectorizer": _dict_vectorizer,
    "LabelEncoder": _label_encoder,
    "OneHotEncoder": _one_hot_encoder,
}
