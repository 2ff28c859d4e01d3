"""Our own records as JSON. Reading follows their annotations, and checks every value.

msgspec does the same, but importing it takes 24 ms against 4 ms for json, on every warm start.
"""

import operator
import types
import typing
from collections.abc import Callable, Mapping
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
        return typing.cast(T, _reader(typing.cast(Any, kind))(json.loads(text)))
    except (TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"not a {kind.__name__}: {error!r}") from None


def _plain(item: Any) -> Any:
    if isinstance(item, np.dtype):
        return item.name
    return dict(item) if hasattr(item, "keys") else vars(item)


@cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    """Returns a function that makes a `kind` from JSON's values. Looking at types is slow."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        first = _reader(arguments[0])
        return lambda value: value if type(value) in arguments else first(value)
    if origin is np.dtype:
        return np.dtype
    if origin is tuple:
        item = _reader(arguments[0])
        return lambda value: tuple(map(item, value))
    if origin is Mapping:
        entry = _reader(arguments[1])
        return lambda value: {key: entry(each) for key, each in value.items()}
    if is_dataclass(kind) or hasattr(kind, "_fields"):
        fields = {name: _reader(each) for name, each in typing.get_type_hints(kind).items()}
        if hasattr(kind, "_fields"):
            return lambda value: kind(*map(operator.call, fields.values(), value))
        return lambda value: kind(**{name: fields[name](each) for name, each in value.items()})

    def plain(value: Any) -> Any:
        if type(value) is kind or (origin is typing.Literal and value in arguments):
            return value
        raise TypeError(f"{value!r:.40} is no {kind}")

    return plain
