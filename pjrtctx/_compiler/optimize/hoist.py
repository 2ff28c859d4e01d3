"""Chooses which of the values that depend only on weights are computed once, at load."""

from collections import defaultdict

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis, fits
from pjrtctx._compiler.ir.mlir import Value, ir

_REQUIRED = "pjrtctx.required"
# XLA fuses these into whatever uses them, so on their own they are not worth storing.
_FREE = ("stablehlo.reshape", "stablehlo.broadcast_in_dim", "stablehlo.slice")


def required(value: Value) -> Value:
    """Marks a value that must be computed at load if it is constant, even if the weights grow."""
    if op := mlir.producer(value):
        op.attributes[_REQUIRED] = ir.UnitAttr.get()
    return value


def choose(constants: ConstantAnalysis) -> list[Value]:
    """Returns the values to store, in the program's order. They leave the weights no larger."""
    needed = {value for exits in constants.exits.values() for value in exits}
    candidates = []
    for op in reversed(constants.order):
        results = [each for each in op.results if each in needed and constants.sources[each]]
        is_worthwhile = op.name not in _FREE and all(map(constants.is_storable, results))
        if is_worthwhile or _REQUIRED in op.attributes:
            candidates += results
        elif results:
            needed.update(op.operands)

    # Each value is charged to the largest weight that it comes from.
    charged = defaultdict(list)
    for value in candidates:
        charged[constants.sources[value][0]].append(value)
    affordable = set()
    for values in charged.values():
        weights = {weight for value in values for weight in constants.sources[value]}
        if fits([*values, *(weights & needed)], weights):
            affordable.update(values)
    return [
        value
        for value in reversed(candidates)
        if value in affordable or _REQUIRED in value.owner.operation.attributes
    ]


def remove_marks(root: mlir.Operation) -> None:
    for op in mlir.walk(root):
        if _REQUIRED in op.attributes:
            del op.attributes[_REQUIRED]
