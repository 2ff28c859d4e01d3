"""Our own records as JSON. Reading follows their annotations, and checks every value."""

import types
import typing
from collections.abc import Mapping
from dataclasses import is_dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def encode(value: object) -> str:
    import json  # which choosing a CPU does not need

    return json.dumps(value, default=_plain, sort_keys=True)


def decode(kind: type[T], text: str | bytes) -> T:
    """Raises ValueError if the text is not such a record."""
    import json

    try:
        return typing.cast(T, _restore(kind, json.loads(text)))
    except (TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"not a {kind.__name__}: {error!r}") from None


def _plain(item: Any) -> Any:
    if isinstance(item, np.dtype):
        return item.name
    return dict(item) if hasattr(item, "keys") else vars(item)


@cache
def _fields(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _restore(kind: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if type(value) is kind or (origin is typing.Literal and value in arguments):
        return value
    if origin in (types.UnionType, typing.Union):
        return value if type(value) in arguments else _restore(arguments[0], value)
    if origin is np.dtype:
        return np.dtype(value)
    if origin is tuple:
        return tuple(_restore(arguments[0], item) for item in value)
    if origin is Mapping:
        return {key: _restore(arguments[1], item) for key, item in value.items()}
    if is_dataclass(kind) and isinstance(kind, type):
        return kind(**{name: _restore(_fields(kind)[name], item) for name, item in value.items()})
    if hasattr(kind, "_fields"):
        return kind(*map(_restore, _fields(kind).values(), value))
    raise TypeError(f"{value!r:.40} is no {kind}")
