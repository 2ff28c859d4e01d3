"""Cuts a very long program into functions that XLA does not inline again.

When XLA's CPU back end makes an executable, it compares every step with every other and then
removes the redundant dependencies (`ExecutionGraph::RunTransitiveReductionAndUpdatePriorities`).
That takes cubic time, and no option turns it off. It treats each function on its own, though.
Functions also bound the operands of a fusion, in which LLVM's alias analysis is quadratic.
"""

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.function import edit
from pjrtctx._compiler.ir.mlir import Module, Operation, Value, ir

LONG_PROGRAM, STEPS_PER_FUNCTION = 1000, 200

_FUSED = {*arrays.ELEMENTWISE, *arrays.MOVES, "stablehlo.slice", "stablehlo.constant"}


def apply(module: Module) -> None:
    *operations, _ = mlir.operations(mlir.body(mlir.functions(module)["main"]))
    steps = [index for index, op in enumerate(operations) if _is_a_step(op)]
    if len(steps) > LONG_PROGRAM:
        starts = steps[::STEPS_PER_FUNCTION]
        for start, end in zip(starts, [*starts[1:], None], strict=True):
            _outline(module, operations[start:end], f"pjrtctx.part{start}")


def _is_a_step(op: Operation) -> bool:
    return op.name not in _FUSED or any(mlir.producer(each) is None for each in op.operands)


def _is_free(op: Operation | None) -> bool:
    """Returns whether `op` makes a constant, which each function had better make for itself."""
    if op is not None and op.name in arrays.MOVES:
        return _is_free(mlir.producer(op.operands[0]))
    return op is not None and op.name == "stablehlo.constant"


def _outline(module: Module, operations: list[Operation], name: str) -> None:
    moved = [op for op in operations if not _is_free(op)]
    inner = {each: None for op in moved for each in mlir.walk(op)}
    blocks = [block for op in inner for region in op.regions for block in region]
    own = {value for op in inner for value in op.results}
    own.update(argument for block in blocks for argument in block.arguments)
    # An operation's hash changes with its operands, so this comes before any of them change.
    results = {
        value: uses
        for op in moved
        for value in op.results
        if (uses := [use for use in value.uses if use.owner.operation not in inner])
    }
    function = ir.Operation.parse(f"func.func private @{name}() {{ return }}").operation
    module.body.append(function)
    operands: list[Value] = []
    copies: dict[Value, Value] = {}
    with edit(function) as part:

        def inside(value: Value) -> Value:
            if value not in copies and _is_free(op := mlir.producer(value)) and op:
                given = [inside(each) for each in op.operands]
                with part.at_end():
                    copy = op.clone().operation  # Python cannot read a complex constant's value.
                for index, each in enumerate(given):
                    copy.operands[index] = each
                copies[value] = copy.result
            elif value not in copies:
                operands.append(value)
                copies[value] = part.add_input(value.type)
            return copies[value]

        for op in inner:
            for index, value in enumerate(op.operands):
                if value not in own:
                    op.operands[index] = inside(value)
        with ir.InsertionPoint.after(operations[-1]):
            callee = ir.FlatSymbolRefAttr.get(name)
            call = mlir.create("func.call", operands, mlir.types(results), callee=callee)
        call.attributes["mhlo.frontend_attributes"] = ir.Attribute.parse('{inlineable = "false"}')
        for value, returned in zip(results, call.results, strict=True):
            for use in results[value]:
                use.owner.operands[use.operand_number] = returned
            part.add_output(value)
        end = mlir.terminator(part.block)
        for op in moved:
            op.move_before(end)
