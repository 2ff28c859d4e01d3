"""Takes the preparation of weights out of a program, and describes it as a WeightPlan.

Each form is a small step with few operands, so that a load can free one weight before it reads
the next. On a CPU, NumPy does the simple steps, which saves compiling them. The others become
small programs, and steps that compute the same thing share one.
"""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis, contents
from pjrtctx._compiler.ir.function import edit
from pjrtctx._compiler.ir.mlir import Module, Operation, Value, ir
from pjrtctx._compiler.legalize import entry
from pjrtctx._compiler.optimize import hoist
from pjrtctx._compiler.spec import Form, WeightPlan

# The operations that _weights/evaluate.py has, and the attributes that it takes, in order.
_MOVES = {
    "reshape": (),
    "transpose": ("permutation",),
    "broadcast_in_dim": ("broadcast_dimensions",),
    "slice": ("start_indices", "limit_indices", "strides"),
    "pad": ("edge_padding_high",),
    "reverse": ("dimensions",),
    "concatenate": (),
}
_FOR_FLOATS = ("add", "subtract", "multiply", "divide", "negate", "sqrt", "rsqrt")
_FOR_INTEGERS = ("add", "subtract", "multiply", "and", "or")
_FLOATS, _INTEGERS = ("f32", "f64", "bf16", "f16"), ("i8", "ui8", "i16", "i32", "i64", "i4", "ui4")


class Planned(NamedTuple):
    plan: WeightPlan
    programs: list[Module]
    constants: list[bytes]


def extract(
    main: Operation,
    weights: Mapping[Value, int | bytes],
    constants: ConstantAnalysis | None,
    uses_numpy: bool,
) -> Planned:
    """Replaces the weights among the inputs of `main` by the forms that it needs, which go last.

    `weights` has the position of each bound input, and the contents of each lifted constant.
    Without `constants`, the program takes its weights as they are.
    """
    builder, stored = _Builder(), hoist.choose(constants) if constants else []
    hoist.remove_marks(main)
    for value, source in weights.items():
        builder.add_source(value, source)
    if constants:
        for value, in_numpy in _steps(stored, constants, uses_numpy):
            builder.add_step(value, in_numpy)
    inputs = [builder.index_of[value] for value in stored]
    with edit(main) as function:
        for value in stored:
            value.replace_all_uses_with(function.add_input(value.type))
        for op in reversed(constants.order if constants else []):
            mlir.erase_unused(op)
        used = [value for value in weights if mlir.is_used(value)]
        inputs += [builder.index_of[value] for value in used]
        for value in used:
            moved = function.add_input(value.type)
            function.input_attributes[-1] = function.input_attributes[value.arg_number]
            value.replace_all_uses_with(moved)
        function.reread_outputs()
        for value in reversed(list(weights)):
            function.remove_input(value)
    digests = tuple(hashlib.sha256(data).hexdigest() for data in builder.constants)
    programs = [module for _, module in builder.programs.values()]
    plan = WeightPlan(tuple(builder.forms), tuple(inputs), digests)
    return Planned(plan, programs, list(builder.constants))


def _steps(
    stored: list[Value], constants: ConstantAnalysis, uses_numpy: bool
) -> list[tuple[Value, bool]]:
    """Returns the values that get a form of their own, in order, and whether NumPy makes each."""
    own, steps = set(stored), []
    inside: dict[Value, set[Value]] = {}  # the programs that need a value; at most two are noted
    for op in reversed(constants.order):
        for value in op.results:
            programs = inside.get(value, set())
            # What several programs need is computed once, or a chain would take quadratic time.
            if value in own or (len(programs) > 1 and constants.is_storable(value)):
                steps.append((value, in_numpy := uses_numpy and _attributes(op) is not None))
                if in_numpy:
                    own.update(op.operands)
                    continue
                programs = {value}
            for operand in op.operands if programs else ():
                if len(known := inside.setdefault(operand, set())) < 2:
                    known.update(programs)
    return steps[::-1]


def _attributes(op: Operation) -> list[int] | None:
    """Returns the attributes of a form for `op`, or None if NumPy should not compute it."""
    name = op.name.removeprefix("stablehlo.")
    if name == "constant":
        return [] if contents(op) else None
    if name == "pad" and any(
        [*arrays.listed(op, "edge_padding_low"), *arrays.listed(op, "interior_padding")]
        + [size < 0 for size in arrays.listed(op, "edge_padding_high")]
    ):
        return None
    if name == "concatenate":
        return [op.attributes["dimension"].value]
    if name in _MOVES:
        return [number for each in _MOVES[name] for number in arrays.listed(op, each)]
    if name == "convert":  # NumPy and XLA differ on floats that no integer can hold
        targets = _FLOATS + _INTEGERS if arrays.has_type(op.operands[0], *_INTEGERS) else _FLOATS
        is_plain = arrays.has_type(op.operands[0], *_FLOATS, *_INTEGERS)
        return [] if is_plain and arrays.has_type(op.result, *targets) else None
    for names, types in ((_FOR_FLOATS, _FLOATS[:2]), (_FOR_INTEGERS, _INTEGERS[:5])):
        if name in names and arrays.has_type(op.result, *types):
            return []
    return None


class _Builder:
    def __init__(self) -> None:
        self.forms: list[Form] = []
        self.index_of: dict[Value, int] = {}
        self.programs: dict[str, tuple[int, Module]] = {}
        self.constants: dict[bytes, int] = {}

    def add_source(self, value: Value, source: int | bytes) -> None:
        if isinstance(source, int):
            self._add(value, "weight", [], [source])
        else:
            self._add(
                value, "constant", [], [self.constants.setdefault(source, len(self.constants))]
            )

    def add_step(self, value: Value, in_numpy: bool) -> None:
        op = mlir.producer(value)
        assert op is not None
        name = op.name.removeprefix("stablehlo.")
        if not in_numpy:
            module, operands = self._program_for(value)
            number, _ = self.programs.setdefault(str(module), (len(self.programs), module))
            self._add(value, "program", operands, [number])
        elif name == "constant":
            self.add_source(value, contents(op) or b"")
        else:
            self._add(value, name, list(op.operands), _attributes(op) or [])

    def _add(self, value: Value, name: str, operands: list[Value], attributes: list[int]) -> None:
        _, _, dtype = spec = entry.spec("a weight", value.type)
        earlier = tuple(self.index_of[operand] for operand in operands)
        self.index_of[value] = len(self.forms)
        self.forms.append(Form(name, earlier, tuple(attributes), spec._sizes, dtype))

    def _program_for(self, result: Value) -> tuple[Module, list[Value]]:
        """Returns a program that computes `result` from earlier forms, and their values."""
        module = ir.Module.parse("func.func @main() { return }")
        operands: list[Value] = []
        copies: dict[Value, Value] = {}
        with edit(mlir.functions(module)["main"]) as step, step.at_end():
            pending = [result]
            while pending:
                value, op = pending[-1], mlir.producer(pending[-1])
                if value in copies:
                    pending.pop()
                elif op is None or (value in self.index_of and op.name != "stablehlo.constant"):
                    operands.append(value)
                    copies[value] = step.add_input(value.type)
                elif missing := [operand for operand in op.operands if operand not in copies]:
                    pending += reversed(missing)
                else:
                    copy = op.clone().operation
                    for index, operand in enumerate(op.operands):
                        copy.operands[index] = copies[operand]
                    copies.update(zip(op.results, copy.results, strict=True))
            step.add_output(copies[result])
        mlir.run_passes(module, "strip-debuginfo")  # so that it is the same in every model
        return module, operands
