"""`Padded`: a value of the new program, and the way to call `traced`'s functions on such values."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from pjrtctx._compiler.contract import MAX_PASSED
from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.mlir import Module, Operation, Value, ir
from pjrtctx._compiler.legalize import entry, inline
from pjrtctx._graph.traced.arrays import Ranged, padded
from pjrtctx._graph.varying import sizes
from pjrtctx._graph.varying.ledger import Ledger
from pjrtctx._graph.varying.sizes import Dim, Size
from pjrtctx._tracing import lowering
from pjrtctx._types.dtypes import DType

Axes = Sequence[tuple[Dim, int]]  # the size and the extent of each


@dataclass(frozen=True, eq=False)
class Padded:
    """A value with a static type, and the part of it that is real. A token has the shape ()."""

    value: Value
    shape: tuple[Dim, ...]

    @staticmethod
    def whole(value: Value) -> "Padded":
        return Padded(value, tuple(getattr(value.type, "shape", ())))

    @property
    def extents(self) -> list[int]:
        return list(getattr(self.value.type, "shape", ()))

    @property
    def axes(self) -> list[tuple[Dim, int]]:
        return list(zip(self.shape, self.extents, strict=True))

    @property
    def dtype(self) -> DType:
        return entry.spec("an array", self.value.type).dtype

    @property
    def varies(self) -> bool:
        return sizes.varies(*self.shape)


class Tracer:
    """Has JAX lower a function once for each kind of argument, and adds it to the module."""

    def __init__(self, module: Module, ledger: Ledger, vector: Value) -> None:
        self._module, self._ledger, self._vector = module, ledger, vector
        self._lowered: dict[Hashable, tuple[Operation, Any]] = {}

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function` at the insertion point. It sees each Padded as a tracer or a Ranged."""
        leaves, tree = jax.tree.flatten(arguments)
        if (key := (function, tree, *map(_described, leaves))) not in self._lowered:
            self._lowered[key] = self._lower(function, tree, leaves)
        callee, returned = self._lowered[key]
        operands = [self._vector, *(each.value for each in leaves if isinstance(each, Padded))]
        name = ir.FlatSymbolRefAttr.get(callee.attributes["sym_name"].value)
        types = list(callee.attributes["function_type"].value.results)
        results = iter(mlir.create("func.call", operands, types, callee=name).results)
        return jax.tree.map(
            lambda each: Padded(next(results), each.shape) if _is_array(each) else each, returned
        )

    def _lower(
        self, function: Callable[..., Any], tree: Any, leaves: Sequence[Any]
    ) -> tuple[Operation, Any]:
        returned = []

        def main(vector: Any, *arrays: Any) -> list[Any]:
            self._ledger.vector, rest = vector, iter(arrays)
            given = [_as_traced(next(rest), x) if isinstance(x, Padded) else x for x in leaves]
            returned.append(function(*jax.tree.unflatten(tree, given)))
            return [padded(each) for each in jax.tree.leaves(returned) if _is_array(each)]

        arrays = [(x.extents, x.dtype) for x in leaves if isinstance(x, Padded)]
        abstract = [jax.ShapeDtypeStruct(*each) for each in [([MAX_PASSED], np.int32), *arrays]]
        # Lowering for a TPU uses nothing but plain StableHLO, so it suits any target.
        own = ir.Module.parse(
            lowering.lower(jax.jit(main, keep_unused=True).trace(*abstract), "tpu")
        )
        inline.apply(own)
        callee = mlir.functions(own)["main"]
        callee.attributes["sym_name"] = ir.StringAttr.get(f"pjrtctx.rule.{len(self._lowered)}")
        with ir.InsertionPoint(self._module.body):
            return callee.clone().operation, returned[0]


def _as_traced(array: Any, like: Padded) -> Any:
    return Ranged(array, like.shape) if like.varies else array


def _is_array(value: Any) -> bool:
    return isinstance(value, Ranged | jax.Array)


def _described(value: Any) -> Any:
    if isinstance(value, Padded):
        return value.value.type, *map(_described, value.shape)
    return (Size, value.term) if isinstance(value, Size) else (type(value), repr(value))
