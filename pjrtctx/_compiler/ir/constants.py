"""Which values are the same in every run, because they depend only on weights and constants."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

import numpy as np

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.arrays import nbytes
from pjrtctx._compiler.ir.function import Function, edit
from pjrtctx._compiler.ir.mlir import Module, Operation, Value
from pjrtctx._compiler.legalize import entry
from pjrtctx._kernels.parameters import PLACEHOLDERS
from pjrtctx._types.dtypes import BY_MLIR, Array

GROWTH, SLACK_BYTES = 1.25, 4096  # what padding may add, and still count as no growth
LARGE_BYTES = 16 * 2**10
MAX_SOURCES = 32

_READABLE = {"BF16", "F16", "F32", "F64", "S8", "S16", "S32", "S64", "U8", "U16", "U32"}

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


def movable_weights(module: Module, weights: Collection[Value]) -> list[Value]:
    """Returns the weights that every device has whole. Preparing a split one would join it."""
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
        for value in weights
        if not any(_SPLIT.search(str(attributes[value.arg_number].get(n, ""))) for n in _SHARDINGS)
    ]


class ConstantAnalysis:
    """Finds the values that depend only on weights and constants.

    It is a snapshot, and treats the results of operations that are made later as not constant.

    Attributes:
        sources: For each constant value, the largest of the weights that it comes from, largest
            first. Keeping all of them would take quadratic time on a long chain.
        order: The operations that compute constant values, from first to last.
        exits: For each weight, the values through which it reaches the rest of the program.
    """

    def __init__(
        self,
        main: Operation,
        weights: Iterable[Value],
        in_place: Collection[Value],
        *,
        for_libraries: bool,
    ) -> None:
        """`for_libraries` leaves in the program what XLA recognises a library's work by.

        That is a conversion from an 8-bit or 4-bit type, and a transposed convolution's `reverse`.
        """
        self._in_place = in_place
        ranked = sorted(weights, key=nbytes, reverse=True)
        self._rank = {weight: rank for rank, weight in enumerate(ranked)}
        self.sources: dict[Value, tuple[Value, ...]] = {each: (each,) for each in ranked}
        self.order: list[Operation] = []
        self.exits: dict[Value, set[Value]] = defaultdict(set)
        self._growth: dict[Value, float] = {}
        for op in operations_in_order(main):
            operands = list(op.operands)
            stays = for_libraries and (_widens_narrow_type(op) or op.name == "stablehlo.reverse")
            if not stays and all(each in self.sources for each in operands) and _is_movable(op):
                self.sources.update(dict.fromkeys(op.results, self._merged(operands)))
                self.order.append(op)
                continue
            for operand in operands:
                for weight in self.sources.get(operand, ()):
                    self.exits[weight].add(operand)

    def __contains__(self, value: Value) -> bool:
        return value in self.sources

    def is_storable(self, value: Value) -> bool:
        """Returns whether `value` comes from weights, and is no larger than they are."""
        sources = self.sources.get(value)
        return bool(sources) and fits([value], sources or ())

    def can_replace(self, value: Value, shrinks_by: float = 1) -> bool:
        """Returns whether keeping `value` in another layout would leave the weights no larger.

        `shrinks_by` is for a value that is kept in a narrower type than it has.
        """
        if not (sources := self.sources.get(value)) or any(s in self._in_place for s in sources):
            return False
        if (weight := sources[0]) not in self._growth:
            exits = self.exits[weight]
            origins = {source for each in exits for source in self.sources[each]}
            self._growth[weight] = sum(map(nbytes, exits)) / _allowance(origins)
        return self._growth[weight] <= shrinks_by

    def _merged(self, operands: list[Value]) -> tuple[Value, ...]:
        lists = [sources for each in operands if (sources := self.sources[each])]
        if len(lists) < 2:
            return lists[0] if lists else ()
        return tuple(sorted(set().union(*lists), key=self._rank.__getitem__)[:MAX_SOURCES])


def fits(values: Iterable[Value], weights: Iterable[Value]) -> bool:
    return sum(map(nbytes, values)) <= _allowance(weights)


def _allowance(weights: Iterable[Value]) -> float:
    return GROWTH * sum(map(nbytes, weights)) + SLACK_BYTES


def lift_large_constants(main: Operation) -> dict[Value, bytes]:
    """Turns a program's large constants into inputs, so that they are treated as weights.

    Returns the contents of each new input.
    """
    lifted = {}
    with edit(main) as function:
        for op in operations_in_order(main):
            is_large = op.name == "stablehlo.constant" and nbytes(op.result) >= LARGE_BYTES
            if is_large and arrays.splat(op.result) is None and (data := contents(op)):
                lifted[input := function.add_input(op.result.type)] = data
                op.result.replace_all_uses_with(input)
        function.reread_outputs()
    drop_unused(main)
    return lifted


def contents(constant: Operation) -> bytes | None:
    """Returns a real constant's elements in row-major order, or one element if all are the same."""
    attribute = constant.attributes["value"]
    element = BY_MLIR.get(str(constant.result.type.element_type))
    if not element or element.pjrt not in _READABLE or not hasattr(attribute, "is_splat"):
        return None
    if attribute.is_splat:
        number = attribute.get_splat_value().value
        return np.array(number).astype(element.dtype).tobytes()
    if element.pjrt != "BF16":
        return np.asarray(attribute).tobytes()
    printed = re.match(r'dense<"0x(\w*)"', str(attribute))  # Python's buffers have no bfloat16
    return printed and bytes.fromhex(printed[1])


def operations_in_order(main: Operation) -> list[Operation]:
    """Returns the operations of a function, its loops and its branches, but not of reducers."""
    found, pending = [], mlir.operations(mlir.body(main))[::-1]
    while pending:
        found.append(op := pending.pop())
        if op.name in CONTROL_FLOW:
            pending += reversed([each for r in op.regions for each in mlir.operations(r.blocks[0])])
    return found


def drop_unused(main: Operation) -> None:
    """Erases operations whose results are unused, which would otherwise keep their weights."""
    for op in reversed(operations_in_order(main)):
        results = list(op.results)
        if results and not any(map(mlir.is_used, results)) and _is_pure(op):
            op.erase()


def _is_pure(op: Operation) -> bool:
    is_kernel = op.name == "stablehlo.custom_call" and mlir.target(op) in PLACEHOLDERS
    return is_kernel or _is_movable(op)


def _widens_narrow_type(op: Operation) -> bool:
    if op.name != "stablehlo.convert":
        return False
    return 1 < getattr(op.operands[0].type.element_type, "width", 0) <= 8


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


def floats(value: Value) -> Array | None:
    """Returns in float64 the numbers that a small constant has, or the one that fills it."""
    op = mlir.producer(arrays.spread(value)[0], "stablehlo.constant")
    if op is None or not arrays.has_type(value, "f16", "bf16", "f32", "f64"):
        return None
    if (number := arrays.splat(op.result)) is not None:
        return np.array(number)
    if nbytes(op.result) > LARGE_BYTES or not (data := contents(op)):
        return None
    dtype = BY_MLIR[str(value.type.element_type)].dtype
    return np.frombuffer(data, dtype).astype(np.float64).reshape(op.result.type.shape)
