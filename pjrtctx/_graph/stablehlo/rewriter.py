"""Walks a module's `main`, and gives each operation that has a symbolic size to its rule."""

import math
from collections.abc import Sequence
from typing import Any

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.constants import CONTROL_FLOW
from pjrtctx._compiler.ir.mlir import Module, Operation, Value, ir
from pjrtctx._compiler.spec import CompileSpec
from pjrtctx._graph.stablehlo import calls, indexing, moves, reductions, windows  # noqa: F401 (RULES)
from pjrtctx._graph.stablehlo.known import Known
from pjrtctx._graph.stablehlo.padded import Axes, Padded, Tracer
from pjrtctx._graph.stablehlo.site import RULES, Rule, Site, name_of
from pjrtctx._graph.traced.arrays import meet, poisoned, require_room
from pjrtctx._graph.varying import sizes
from pjrtctx._graph.varying.ledger import Ledger, NeedsExact
from pjrtctx._graph.varying.sizes import Dim

# These need their rule even where every type is static.
_ALWAYS = (
    *("iota", "get_dimension_size", "real_dynamic_slice", "@shape_assertion"),
    *("dynamic_iota", "dynamic_broadcast_in_dim", "dynamic_reshape", "dynamic_pad"),
    *("dynamic_gather", "dynamic_conv", "@stablehlo.dynamic_reduce_window"),
    "@stablehlo.dynamic_top_k",
)


def is_symbolic(op: Operation) -> bool:
    return any("?" in str(value.type) for value in (*op.operands, *op.results))


def rule_for(op: Operation) -> Rule | None:
    is_foreign = op.name == "stablehlo.custom_call" and not mlir.target(op).startswith("stablehlo.")
    return RULES.get(name_of(op), calls.custom_call if is_foreign else None)


class Rewriter:
    """The old operations stay until `finish`, since `Known` reads them.

    Attributes:
        work: The number of elements that the rewritten operations produce.
    """

    def __init__(
        self, module: Module, spec: CompileSpec, ledger: Ledger, vector: Value, poisons: bool
    ) -> None:
        self._new: dict[Value, Padded] = {}
        self._kept: list[Operation] = []
        self._replaced: list[Operation] = []
        self._module, self._spec, self._poisons = module, spec, poisons
        self._traced = Tracer(module, ledger, vector)
        self._known = Known(lambda value: self.operand(value).shape)
        self.work: Dim = 0

    def operand(self, value: Value) -> Padded:
        return self._new.get(value) or Padded.whole(value)

    def retype(self, value: Value, axes: Axes) -> None:
        """Makes an argument, or a result of a loop or a branch, stand for itself with padding."""
        if axes:
            value.set_type(arrays.shaped(value, [extent for _, extent in axes]))
            self._new[value] = Padded(value, tuple(size for size, _ in axes))

    def block(self, block: Any) -> list[Padded]:
        """Rewrites a block, and returns its results."""
        *operations, end = mlir.operations(block)
        for op in operations:
            try:
                with ir.InsertionPoint(op):
                    self._operation(op)
            except NeedsExact as need:
                need.node = need.node or name_of(op)
                raise
            except Exception as error:  # exact sizes give a result, or a clearer error
                raise NeedsExact([], name_of(op)) from error
        return self._redirect(end)

    def finish(self) -> None:
        for op in self._kept:
            self._redirect(op)
        for op in reversed(self._replaced):
            op.erase()

    def _site(self, op: Operation) -> Site:
        return Site(op, self._module, self._spec, self._traced, self._known)

    def _redirect(self, op: Operation, operands: Sequence[Padded] = ()) -> list[Padded]:
        operands = list(operands or map(self.operand, op.operands))
        for at, each in enumerate(operands):
            op.operands[at] = each.value
        return operands

    def _operation(self, op: Operation) -> None:
        if op.name in CONTROL_FLOW:
            return self._loop(op) if op.name == "stablehlo.while" else self._branch(op)
        for region in op.regions:
            self.block(region.blocks[0])
        operands, name = list(map(self.operand, op.operands)), name_of(op)
        if name not in _ALWAYS and not is_symbolic(op) and not any(x.varies for x in operands):
            return self._kept.append(op)
        if (rule := rule_for(op)) is None:
            raise NeedsExact([])
        results = rule(site := self._site(op), *operands)
        results = [results] if isinstance(results, Padded) else results
        for old, new in zip(op.results, results, strict=True):
            self._new[old] = self._settled(site, new, old)
            self.work += math.prod(new.shape)
        self._replaced.append(op)
        if name == "@shape_assertion":
            self._learn(op.operands[0])
        return None

    def _settled(self, site: Site, x: Padded, declared: Value) -> Padded:
        """An axis has no padding unless it varies, and it cannot vary if the module says so."""
        pairs = zip(x.axes, Padded.whole(declared).shape, strict=True)
        axes = [own if size < 0 else meet(own, (size, size)) for own, size in pairs]
        require_room([size for size, _ in axes], [extent for _, extent in axes])
        x = site.fitted(x, [(size, n if sizes.varies(size) else size) for size, n in axes])
        return self._traced(poisoned, x) if self._poisons and x.varies else x

    def _learn(self, assertion: Value) -> None:
        """An input's size that must equal an expression of others is from now on that."""
        test = mlir.producer(assertion, "stablehlo.compare")
        measure = test and mlir.producer(test.operands[0], "stablehlo.get_dimension_size")
        if test and measure and mlir.direction(test) == "EQ":
            axes, at = (
                (x := self.operand(measure.operands[0])).axes,
                measure.attributes["dimension"],
            )
            axes[at.value] = (size := self._known(test.operands[1]).item()), axes[at.value][1]
            if sizes.varies(size) and x.varies and sizes.varies(x.shape[at.value]):
                self._new[measure.operands[0]] = Padded(x.value, tuple(n for n, _ in axes))

    def _loop(self, op: Operation) -> None:
        states = self._redirect(op)
        for values in (mlir.body(op, 0).arguments, mlir.body(op, 1).arguments, op.results):
            for value, state in zip(values, states, strict=True):
                self.retype(value, state.axes)
        self.block(mlir.body(op, 0))
        self._return_like(mlir.body(op, 1), self.block(mlir.body(op, 1)), states)

    def _branch(self, op: Operation) -> None:
        self._redirect(op)
        blocks = [region.blocks[0] for region in op.regions]
        first, *others = map(self.block, blocks)
        for block, results in zip(blocks[1:], others, strict=True):
            self._return_like(block, results, first)
        for value, result in zip(op.results, first, strict=True):
            self.retype(value, result.axes)

    def _return_like(self, block: Any, results: Sequence[Padded], like: Sequence[Padded]) -> None:
        """XLA needs the same extents on every path."""
        site, pairs = (
            self._site(end := mlir.terminator(block)),
            list(zip(results, like, strict=True)),
        )
        sizes.require(all(result.shape == other.shape for result, other in pairs))
        with ir.InsertionPoint(end):
            self._redirect(end, [site.fitted(result, other.axes) for result, other in pairs])
