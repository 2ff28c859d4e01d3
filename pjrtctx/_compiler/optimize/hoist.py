"""Moves what depends only on weights into small programs, which run once, at load.

Each step reads a few weights, so that they can be freed before the next are read. Steps of the same
form share one program.
"""

from collections.abc import Mapping
from typing import NamedTuple

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis, fits
from pjrtctx._compiler.ir.function import edit
from pjrtctx._compiler.ir.mlir import Module, Operation, Value, ir
from pjrtctx._compiler.legalize import entry
from pjrtctx._compiler.spec import Preparation, Slot, Step

_REQUIRED = "pjrtctx.required"
# XLA fuses these into whatever uses them, so on their own they are not worth a step.
_FREE = ("stablehlo.reshape", "stablehlo.broadcast_in_dim")


def required(value: Value) -> Value:
    """Attributes a result that must be prepared at load, even if the weights grow."""
    if op := mlir.producer(value):
        op.attributes[_REQUIRED] = ir.UnitAttr.get()
    return value


class _Group(NamedTuple):
    weights: set[Value]
    values: list[Value]


def apply(
    main: Operation, weights: Mapping[int, Value], constants: ConstantAnalysis | None
) -> tuple[Preparation, list[Module]]:
    """Leaves `main` with its other inputs, and after them those that the Preparation binds.

    Without `constants`, those are just the weights that it uses.
    """
    position_of = {value: position for position, value in weights.items()}
    programs: dict[str, tuple[int, Module]] = {}
    steps: list[Step] = []
    slots: list[Slot] = []
    with edit(main) as function:
        for group in _groups(constants) if constants else ():
            module, sources = _extract(group.values)
            number, _ = programs.setdefault(str(module), (len(programs), module))
            for index, value in enumerate(group.values):
                slots.append(Slot(len(steps), index, entry.spec("a prepared weight", value.type)))
                value.replace_all_uses_with(function.add_input(value.type))
            steps.append(Step(number, tuple(position_of[source] for source in sources)))
        function.reread_outputs()
        for op in reversed(constants.order if constants else []):
            mlir.erase_unused(op)
        for position, value in weights.items():
            if mlir.users(value):
                slots.append(Slot(None, position, entry.spec("a weight", value.type)))
                function.move_input_to_end(value)
            else:
                function.remove_input(value)
    modules = [module for _, module in programs.values()]
    for module in modules:  # so that the same step is the same bytes, in whichever model
        mlir.run_passes(module, "strip-debuginfo")
    signatures = tuple(map(entry.signature, modules))
    return Preparation(signatures, tuple(steps), tuple(slots)), modules


def _groups(constants: ConstantAnalysis) -> list[_Group]:
    """The values to store, gathered by the weights that they share."""
    needed = {value for exits in constants.exits.values() for value in exits}
    stored = []
    for op in reversed(constants.order):
        if not (
            results := [each for each in op.results if each in needed and constants.sources[each]]
        ):
            continue
        worthwhile = op.name not in _FREE and all(map(constants.is_storable, results))
        if worthwhile or _REQUIRED in op.attributes:
            stored += results
        else:
            needed.update(op.operands)

    group_of: dict[Value, _Group] = {}
    for value in reversed(stored):
        group = _Group(set(constants.sources[value]), [])
        for other in {
            id(g): g for w in constants.sources[value] if (g := group_of.get(w))
        }.values():
            group.weights.update(other.weights)
            group.values.extend(other.values)
        group.values.append(value)
        group_of.update(dict.fromkeys(group.weights, group))

    rank = {value: index for index, value in enumerate(reversed(stored))}
    groups = []
    for weights, values in {id(group): group for group in group_of.values()}.values():
        if not fits([*values, *(weights & needed)], weights):
            values = [v for v in values if _REQUIRED in v.owner.operation.attributes]
        if values:
            groups.append(_Group(weights, sorted(values, key=rank.__getitem__)))
    return sorted(groups, key=lambda group: rank[group.values[0]])


def _extract(values: list[Value]) -> tuple[Module, list[Value]]:
    """A program that computes `values`, and the weights that it takes."""
    module = ir.Module.parse("func.func @main() { return }")
    sources: list[Value] = []
    copies: dict[Value, Value] = {}
    with edit(mlir.functions(module)["main"]) as step, step.at_end():
        pending = values[::-1]
        while pending:
            value = pending[-1]
            op = mlir.producer(value)
            if value in copies:
                pending.pop()
            elif op is None:
                sources.append(value)
                copies[value] = step.add_input(value.type)
            elif missing := [operand for operand in op.operands if operand not in copies]:
                pending += reversed(missing)
            else:
                copies.update(zip(op.results, _copy(op, copies).results, strict=True))
        for value in values:
            step.add_output(copies[value])
    return module, sources


def _copy(op: Operation, copies: Mapping[Value, Value]) -> Operation:
    copy = op.clone().operation
    for index, operand in enumerate(op.operands):
        copy.operands[index] = copies[operand]
    if _REQUIRED in copy.attributes:
        del copy.attributes[_REQUIRED]
    return copy
