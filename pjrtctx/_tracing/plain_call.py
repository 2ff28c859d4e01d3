"""Turns a call with any pytrees into one whose trees `jax.export` can store. This imports jax."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax

from pjrtctx._process.jax_internals import serialization_registry
from pjrtctx._types.errors import ArgumentError
from pjrtctx._types.pytree import is_array, is_class, named_values, open_node
from pjrtctx._types.tree import check_depth

Restore = Callable[[Any], Any]  # turns a plain tree back into the kind of value that it came from

_NUMBERS = (bool, int, float, complex)
_Jitted = type(jax.jit(abs))


class PlainCall:
    """A function and its example arguments, in which only dicts, lists and tuples hold arrays.

    Attributes:
        jitted: The function that takes and returns such trees.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        names: The names of the positional arguments.
        traced: The trace of that call.
        weights: The values of the arguments that the user named as weights, by dotted name.
    """

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._function, self._keywords = function, dict(kwargs)
        self.jitted: Any = function
        self._positional = dict(zip(_parameter_names(function, len(args)), args, strict=True))
        self._stored = self._take_weight_names()
        given = self._positional | self._keywords
        self.weights = {
            name: value
            for name, value in named_values({name: given[name] for name in self._stored}).items()
            if is_array(value) or not is_class(given[name.partition(".")[0]])
        }
        if any(isinstance(value, jax.ShapeDtypeStruct) for value in self.weights.values()):
            raise ArgumentError("weights= needs arrays with values, not jax.ShapeDtypeStruct")
        if isinstance(function, _Jitted) and self._trace_unchanged():
            return
        try:
            self._trace(fixes_numbers=False)
        except TypeError:  # a class may use a number in Python, as a flag or a size
            self._trace(fixes_numbers=True)

    def _take_weight_names(self) -> list[str]:
        """`weights=` is the function's own argument, unless it names the function's arguments."""
        value = self._keywords.get("weights")
        names = list(value) if isinstance(value, list | tuple) else [value]
        if not names or not all(isinstance(name, str) for name in names):
            if "weights" not in self._keywords or _takes_weights(self._function):
                return []
        elif {*names} <= {*self._positional, *self._keywords.keys() - {"weights"}}:
            del self._keywords["weights"]
            return [str(name) for name in names]
        elif _takes_weights(self._function):
            return []
        listed = ", ".join([*self._positional, *sorted(self._keywords.keys() - {"weights"})])
        raise ArgumentError(f"weights= must name arguments, which are {listed}, not {value!r:.60}")

    def _trace_unchanged(self) -> bool:
        """A jitted function is exported itself if it can be, to keep its shardings."""
        self.names = list(self._positional)
        self.args, self.kwargs = list(self._positional.values()), self._keywords
        with suppress(TypeError):
            self.traced = self.jitted.trace(*self.args, **self.kwargs)
            trees = self.traced.args_info, self.traced.out_info
            if len(trees[0][0]) < len(self.args):  # some are static, so JAX's own names must do
                self.names = []
            structures = jax.tree.map(lambda _: 0, trees)
            return bool(jax.tree.structure(_split(structures)[0]) == jax.tree.structure(structures))
        return False

    def _trace(self, fixes_numbers: bool) -> None:
        given = self._positional | self._keywords
        parts = {n: _split(v, fixes_numbers or n in self._stored) for n, v in given.items()}
        plain = {n: tree for n, (tree, _) in parts.items() if tree is not None or given[n] is None}
        self.names = [name for name in self._positional if name in plain]
        self.args = [plain[name] for name in self.names]
        self.kwargs = {name: plain[name] for name in self._keywords if name in plain}

        def call(*args: Any, **kwargs: Any) -> Any:
            trees = dict(zip(self.names, args, strict=True)) | kwargs
            values = {name: restore(trees.get(name)) for name, (_, restore) in parts.items()}
            positional = [values.pop(name) for name in self._positional]
            return _split(self._function(*positional, **values))[0]

        call.__name__ = getattr(self._function, "__name__", "call")
        donated = [at for at, name in enumerate(self.names) if name in self._donated()]
        self.jitted = jax.jit(call, donate_argnums=donated)
        self.traced = self.jitted.trace(*self.args, **self.kwargs)

    def _donated(self) -> list[str]:
        options = getattr(self._function, "_jit_info", None)
        numbers = options.donate_argnums if options else ()
        return [name for at, name in enumerate(self._positional) if at in numbers]


def _split(
    value: Any, fixes_numbers: bool = False, in_class: bool = False, depth: int = 0
) -> tuple[Any, Restore]:
    """Returns the arrays of a value as a plain tree, and the way back.

    What is left out keeps the value that it has now. With `fixes_numbers`, that includes the
    Python numbers inside classes.
    """
    check_depth(depth)
    if (node := open_node(value)) is None:
        is_traced = isinstance(value, _NUMBERS) and not (fixes_numbers and in_class)
        if is_array(value) or is_traced:
            return value, lambda traced: traced
        return None, lambda _: value
    inner = partial(_split, fixes_numbers=fixes_numbers, in_class=in_class or is_class(value))
    parts = [inner(child, depth=depth + 1) for child in node.children]
    trees = [tree for tree, _ in parts]

    def restore(children: Sequence[Any]) -> Any:
        return node.rebuild([back(child) for (_, back), child in zip(parts, children, strict=True)])

    if type(value) in (tuple, list) or type(value) in serialization_registry:
        return node.rebuild(trees), lambda tree: restore(_children(tree))
    if node.is_box:
        return trees[0], lambda tree: restore([tree])
    named = dict(zip(node.keys, trees, strict=True))
    if len(named) < len(trees):
        raise ArgumentError(f"two keys of a {type(value).__name__} are the same as text")
    if type(value) is not dict:
        named = {key: tree for key, tree in named.items() if tree is not None}
    return named, lambda tree: restore([tree.get(key) for key in node.keys])


def _children(value: Any) -> Sequence[Any]:
    node = open_node(value)
    return node.children if node else ()


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # a function that is written in C may have no signature
        return {}


def _takes_weights(function: Callable[..., Any]) -> bool:
    every = _parameters(function).values()
    return any(each.name == "weights" or each.kind is each.VAR_KEYWORD for each in every)


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    every = _parameters(function).values()
    names = [each.name for each in every if each.kind <= each.POSITIONAL_OR_KEYWORD][:count]
    rest = [each.name for each in every if each.kind is each.VAR_POSITIONAL]
    if rest and count == len(names) + 1:
        return [*names, *rest]
    return [*names, *(f"arg{index}" for index in range(len(names), count))]
