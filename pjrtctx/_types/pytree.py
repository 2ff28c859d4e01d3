"""Looks inside other libraries' containers, such as modules, optimiser states and dataclasses.

JAX is never imported here. If the caller has one of its pytrees, it is imported already.
"""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pjrtctx._types.errors import ArgumentError
from pjrtctx._types.tree import Path, check_depth, dotted


class Node(NamedTuple):
    keys: Sequence[str]
    children: Sequence[Any]
    rebuild: Callable[[Sequence[Any]], Any]  # returns a container like it, with other children
    is_box: bool = False  # it only wraps one value, as Flax's variables do, and adds no name


def open_node(value: Any) -> Node | None:
    """Returns the parts of a container, or None for a leaf."""
    kind = type(value)
    if kind in (tuple, list):
        return Node([str(index) for index in range(len(value))], value, kind)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Node(value._fields, value, lambda children: kind(*children))
    if kind is not dict and (node := _open_registered(value)):
        return node
    if isinstance(value, Mapping):
        return Node(
            [*map(str, value)], [*value.values()], lambda new: dict(zip(value, new, strict=True))
        )
    if isinstance(value, tuple | list):
        return open_node(tuple(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and not is_array(value):
        names = [field.name for field in dataclasses.fields(value)]
        fields = [getattr(value, name) for name in names]
        return Node(names, fields, lambda new: _with_fields(value, names, new))
    return None


def is_array(value: Any) -> bool:
    """Flax's variables pass their array's attributes on, but are containers."""
    has_type = hasattr(value, "dtype") and hasattr(value, "shape") and not isinstance(value, type)
    return has_type and _open_registered(value) is None


def named_values(tree: Any) -> dict[str, Any]:
    """Returns each array of a tree by its dotted key path.

    A class's settings that are not numbers, such as an activation function, are left out.
    """
    found = list(_values(tree, (), in_class=False))
    if len(named := dict(found)) != len(found):
        raise ArgumentError("two of the arrays have the same dotted name")
    return named


def is_class(value: Any) -> bool:
    return not isinstance(value, dict | list | tuple)


def _values(tree: Any, path: Path, in_class: bool) -> Iterator[tuple[str, Any]]:
    check_depth(len(path))
    if node := open_node(tree):
        for key, child in zip(node.keys, node.children, strict=True):
            below = path if node.is_box else (*path, key)
            yield from _values(child, below, in_class or is_class(tree))
    elif tree is not None and (not in_class or is_array(tree) or isinstance(tree, int | float)):
        yield dotted(*path), key_data(tree)


def key_data(value: Any) -> Any:
    """Returns a JAX random key as the integers that a program takes, and anything else as it is."""
    jax = sys.modules.get("jax")
    is_key = jax and isinstance(value, jax.Array) and str(value.dtype).startswith("key<")
    return jax.random.key_data(value) if jax and is_key else value


def _open_registered(value: Any) -> Node | None:
    if value is None or (jax := sys.modules.get("jax")) is None:
        return None
    visits = iter([False])  # so that only the root is opened
    pairs, structure = jax.tree_util.tree_flatten_with_path(value, lambda _: next(visits, True))
    if pairs and not pairs[0][0]:
        return None
    keys = [jax.tree_util.keystr(path, simple=True) for path, _ in pairs]
    is_box = keys in (["value"], ["raw_value"]) and not isinstance(value, Mapping)
    return Node(keys, [child for _, child in pairs], structure.unflatten, is_box)


def _with_fields(original: Any, names: Sequence[str], values: Sequence[Any]) -> Any:
    changed = copy.copy(original)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(changed, name, value)  # even if it is frozen
    return changed
