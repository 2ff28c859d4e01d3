"""Turns the arguments of a call into a flat tuple of arrays, and back."""

from collections.abc import Mapping, Sequence
from typing import Any

from pjrtctx._drivers._native import flatten
from pjrtctx._types.errors import ArgumentError
from pjrtctx._types.pytree import is_array, is_class, named_values
from pjrtctx._types.signature import Parameter
from pjrtctx._types.tree import dotted, flatten_like, leaves, map_leaves


class CallSignature:
    """The parameters that stay in a model's call. Each can be given by position or by name."""

    def __init__(self, parameters: Sequence[Parameter], gathers_inputs: bool) -> None:
        self._parameters, self._gathers_inputs = parameters, gathers_inputs
        self._names = [each.name for each in parameters]
        self._template = tuple(each.tree for each in parameters)

    def flatten(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """Returns the value of each leaf of the parameters, in order."""
        if self._gathers_inputs and not kwargs:
            args = self._gathered(args)
        if len(args) + len(kwargs) != len(self._names):
            raise self._mismatch(args, kwargs)
        if kwargs:
            try:
                args = (*args, *map(kwargs.__getitem__, self._names[len(args) :]))
            except KeyError:
                raise self._mismatch(args, kwargs) from None
        if (values := flatten(self._template, args)) is not None:
            return values
        pairs = zip(self._parameters, args, strict=True)
        return tuple(leaf for parameter, value in pairs for leaf in _leaves_for(parameter, value))

    def unflatten(self, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Returns the positional and keyword arguments of the call that has these leaves."""
        remaining = iter(values)
        trees = [(p, map_leaves(lambda _: next(remaining), p.tree)) for p in self._parameters]
        return [t for p, t in trees if not p.keyword], {p.name: t for p, t in trees if p.keyword}

    def _gathered(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Packs inputs that were spread into a last argument of the form `([*inputs],)`."""
        before, inputs = args[: len(self._names) - 1], args[len(self._names) - 1 :]
        is_packed = len(inputs) == 1 and isinstance(inputs[0], tuple | list)
        return args if is_packed else (*before, (list(inputs),))

    def _mismatch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ArgumentError:
        named = f" and the keywords {list(kwargs)}" if kwargs else ""
        return ArgumentError(
            f"the model takes {len(self._names)} arguments ({', '.join(self._names)}), "
            f"but was given {len(args)} by position{named}"
        )


def _leaves_for(parameter: Parameter, value: Any) -> list[Any]:
    """Returns the leaves of a value that has the parameter's structure, or else its key paths."""
    found: list[Any] = []
    try:
        flatten_like(parameter.tree, value, (parameter.name,), found)
    except ArgumentError:
        wanted, given = [dotted(*path) for path, _ in leaves(parameter.tree)], named_values(value)
        # A class's numbers may be settings, which the exporter fixed.
        settings = {name for name, leaf in given.items() if is_class(value) and not is_array(leaf)}
        if sorted(given.keys() - settings.difference(wanted)) != sorted(wanted):
            raise
        return [given[name] for name in wanted]
    return found


def tuple_with_names(names: Sequence[str]) -> type[tuple[Any, ...]]:
    """Returns a kind of tuple that can also be indexed by these names."""
    places = {name: index for index, name in enumerate(names)}

    class Outputs(tuple[Any, ...]):
        def __getitem__(self, key: Any) -> Any:
            if isinstance(key, str) and key not in places:
                raise KeyError(f"the model has no output {key!r}; it has {', '.join(names)}")
            return super().__getitem__(places[key] if isinstance(key, str) else key)

        def __reduce__(self) -> Any:
            return tuple, (tuple(self),)

    return Outputs
