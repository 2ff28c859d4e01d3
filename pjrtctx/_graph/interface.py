"""The array interface that operators are written against, which has two implementations.

`jnp` and `lax` have the names and meanings of JAX's modules, and a few more. `ranges` is for the
operators that handle padding themselves. Each name is looked up when it is used: in `interpreted`
by default, and in `traced` while a stage is being traced.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

from pjrtctx._graph.interpreted import jnp as plain_jnp
from pjrtctx._graph.interpreted import lax as plain_lax
from pjrtctx._graph.interpreted import ranges as plain_ranges


class Implementation(NamedTuple):
    jnp: ModuleType
    lax: ModuleType
    ranges: ModuleType


INTERPRETED = Implementation(plain_jnp, plain_lax, plain_ranges)
_current = ContextVar("implementation", default=INTERPRETED)


class _Module:
    def __init__(self, position: int) -> None:
        self._position = position

    def __getattr__(self, name: str) -> Any:
        return getattr(_current.get()[self._position], name)


jnp, lax, ranges = map(_Module, range(3))


@contextmanager
def using(implementation: Implementation) -> Iterator[None]:
    token = _current.set(implementation)
    try:
        yield
    finally:
        _current.reset(token)
