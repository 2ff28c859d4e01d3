"""Which values are the same in every run, because they depend only on weights and constants."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.arrays import nbytes
from pjrtctx._compiler.ir.function import Function
from pjrtctx._compiler.ir.mlir import Module, Operation, Value
from pjrtctx._compiler.legalize import entry

GROWTH, SLACK_BYTES = 1.25, 4096  # what padding may add, and still count as no growth

CONTROL_FLOW = ("stablehlo.while", "stablehlo.case", "stablehlo.if")
# These have effects, depend on where they run, or refer to the rest of the module.
_UNMOVABLE = (
    *(f"stablehlo.{name}" for name in ("custom_call", "composite", "rng", "return", "after_all")),
    *(f"stablehlo.{name}" for name in ("all_", "collective_", "reduce_scatter", "infeed", "send")),
    *(f"stablehlo.{name}" for name in ("partition_id", "replica_id", "outfeed", "recv")),
    "stablehlo.optimization_barrier",
    *CONTROL_FLOW,
    *("func.", "sdy.", "mhlo."),
)


_SHARDINGS = ("sdy.sharding", "mhlo.sharding")
_SPLIT = re.compile(r'\{"|devices=')  # an axis of a mesh, or a tiling


def movable_weights(module: Module, weights: Mapping[int, Value]) -> list[Value]:
    """Those that every device has whole. Preparing another would lose the way that it is split."""
    main = mlir.functions(module)["main"]
    ordinary = (op for op in mlir.walk(main) if op.name != "stablehlo.custom_call")
    if (
        not weights
        or entry.device_counts(module)[0] > 1
        or any(name in op.attributes for op in ordinary for name in _SHARDINGS)
    ):
        return []
    attributes = Function(main).input_attributes
    return [
        value
        for at, value in weights.items()
        if not any(_SPLIT.search(str(attributes[at].get(name, ""))) for name in _SHARDINGS)
    ]


class ConstantAnalysis:
    """A snapshot: it knows nothing of operations that are made later."""

    def __init__(
        self, main: Operation, weights: Iterable[Value], shared: Collection[Value]
    ) -> None:
        self.shared = shared  # weights that something else holds too, so a copy is one more
        self.sources: dict[Value, frozenset[Value]] = {each: frozenset([each]) for each in weights}
        self.order: list[Operation] = []  # what computes fixed values, from first to last
        self.exits: dict[Value, set[Value]] = defaultdict(set)  # how each weight reaches the rest
        for op in operations_in_order(main):
            operands = list(op.operands)
            if all(each in self.sources for each in operands) and _is_movable(op):
                sources = frozenset[Value]().union(*map(self.sources.__getitem__, operands))
                self.sources.update(dict.fromkeys(op.results, sources))
                self.order.append(op)
                continue
            for operand in operands:
                for weight in self.sources.get(operand, ()):
                    self.exits[weight].add(operand)

    def __contains__(self, value: Value) -> bool:
        return value in self.sources

    def is_storable(self, value: Value) -> bool:
        """Whether it comes from weights, and is no larger than they are."""
        sources = self.sources.get(value)
        return bool(sources) and fits([value], sources or ())

    def can_replace(self, value: Value) -> bool:
        """Whether keeping it in another layout would leave the weights no larger."""
        if not self.is_storable(value):
            return False
        weight = max(self.sources[value], key=nbytes)
        exits = self.exits[weight]
        return fits(exits, {source for each in exits for source in self.sources[each]})

    def is_shared(self, value: Value) -> bool:
        return any(weight in self.shared for weight in self.sources.get(value, ()))


def fits(values: Iterable[Value], weights: Iterable[Value]) -> bool:
    return sum(map(nbytes, values)) <= GROWTH * sum(map(nbytes, weights)) + SLACK_BYTES


def operations_in_order(main: Operation) -> list[Operation]:
    """Those of the function, its loops and its branches; not those of reducers and the like."""
    found, pending = [], mlir.operations(mlir.body(main))[::-1]
    while pending:
        found.append(op := pending.pop())
        if op.name in CONTROL_FLOW:
            pending += reversed([each for r in op.regions for each in mlir.operations(r.blocks[0])])
    return found


def drop_unused(main: Operation) -> None:
    """What a rewrite left behind would keep its weights. CSE drops only the last of a chain."""
    for op in reversed(operations_in_order(main)):
        if len(op.results) and not any(map(mlir.users, op.results)) and _is_movable(op):
            op.erase()


def _is_movable(op: Operation) -> bool:
    if op.name.startswith(_UNMOVABLE):
        return False
    if not len(op.regions):
        return True
    *inner, _ = mlir.walk(op)
    blocks = [region.blocks[0] for each in (op, *inner) for region in each.regions]
    own = {value for each in inner for value in each.results}
    own |= {argument for block in blocks for argument in block.arguments}
    return all(
        (each.name == "stablehlo.return" or not each.name.startswith(_UNMOVABLE))
        and own.issuperset(each.operands)
        for each in inner
    )
