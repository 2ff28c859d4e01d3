"""Nested tuples, lists and dicts. None is an empty branch; anything else is a leaf."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pjrtctx._types.errors import ArgumentError

Tree = Any
Path = tuple[str | int, ...]

MAX_DEPTH = 100


def dotted(*path: str | int) -> str:
    return ".".join(map(str, path))


def leaves(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf, after the keys that lead to it."""
    check_depth(len(path))
    if isinstance(tree, tuple | list | Mapping):
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(child, (*path, key))
    elif tree is not None:
        yield path, tree


def map_leaves(function: Callable[[Any], Any], tree: Tree, depth: int = 0) -> Tree:
    check_depth(depth)
    if isinstance(tree, tuple | list):
        children = [map_leaves(function, child, depth + 1) for child in tree]
        if isinstance(tree, list):
            return children
        return type(tree)(*children) if hasattr(tree, "_fields") else tuple(children)
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, child, depth + 1) for key, child in tree.items()}
    return None if tree is None else function(tree)


def flatten_like(template: Tree, value: Tree, path: Path, found: list[Any]) -> None:
    """Appends what `value` has at each leaf of `template`. A list does for a tuple."""
    if isinstance(template, dict):
        if not isinstance(value, Mapping) or value.keys() != template.keys():
            raise _mismatch(path, f"a dict with the keys {list(template)}", value)
        for key, child in template.items():
            flatten_like(child, value[key], (*path, key), found)
    elif isinstance(template, tuple | list):
        if not isinstance(value, tuple | list) or len(value) != len(template):
            raise _mismatch(path, f"a {type(template).__name__} of {len(template)}", value)
        for index, child in enumerate(template):
            flatten_like(child, value[index], (*path, index), found)
    elif template is not None:
        found.append(value)
    elif value is not None:
        raise _mismatch(path, "None", value)


def _mismatch(path: Path, expected: str, value: Tree) -> ArgumentError:
    given = type(value).__name__
    if isinstance(value, Mapping):
        given = f"a {given} with the keys {list(value)}"
    elif isinstance(value, tuple | list):
        given = f"a {given} of {len(value)}"
    return ArgumentError(f"argument {dotted(*path)!r} must be {expected}, not {given}")


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ArgumentError(f"containers are nested more than {MAX_DEPTH} deep")
