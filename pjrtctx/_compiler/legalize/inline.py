"""Inlines calls, and branches whose choice is constant, so that later passes see one function.

MLIR's own inliner leaves every function that has a sharding annotation.
"""

from typing import Any

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.mlir import Module, Operation, Value

NATIVE_COMPOSITES = ("chlo.", "xla.")  # XLA has better code for these than their decomposition


def apply(module: Module) -> None:
    functions = mlir.functions(module)
    pending = mlir.operations(mlir.body(functions["main"]))[::-1]
    while pending:
        op = pending.pop()
        if callee := _callee(op):
            copy = functions[callee].clone(False)
            inner = _splice(op, mlir.body(copy), list(op.operands))
            copy.erase()
        elif (branch := _constant_branch(op)) is not None:
            inner = _splice(op, mlir.body(op, branch), [])
        else:
            if op.name == "sdy.manual_computation":
                _copy_constants_in(op)
            inner = [each for region in op.regions for b in region for each in mlir.operations(b)]
        pending += reversed(inner)
    for name, function in functions.items():
        if name != "main":
            function.attributes["sym_visibility"] = mlir.ir.StringAttr.get("private")
    mlir.run_passes(module, "symbol-dce")


def _callee(op: Operation) -> str | None:
    name = op.name
    if name == "func.call" and "mhlo.frontend_attributes" not in op.attributes:  # meant for XLA
        return str(op.attributes["callee"].value)
    if name == "stablehlo.composite" and not op.attributes["name"].value.startswith(
        NATIVE_COMPOSITES
    ):
        return str(op.attributes["decomposition"].value)
    return None


def _constant_branch(op: Operation) -> int | None:
    """A multi-platform export chooses each platform's kernels this way."""
    if op.name != "stablehlo.case":
        return None
    index = op.operands[0]
    if converted := mlir.producer(index, "stablehlo.convert"):
        index = converted.operands[0]
    constant = mlir.producer(index, "stablehlo.constant")
    if not constant or str(index.type) not in ("tensor<i32>", "tensor<i64>"):
        return None
    chosen: int = constant.attributes["value"].get_splat_value().value
    return chosen if 0 <= chosen < len(op.regions) else None


def _copy_constants_in(op: Operation) -> None:
    """Such as the platform index, which the body of a `shard_map` takes as an argument."""
    block = mlir.body(op)
    for operand, parameter in zip(op.operands, block.arguments, strict=True):
        if (constant := mlir.producer(operand, "stablehlo.constant")) and not operand.type.rank:
            with mlir.ir.InsertionPoint.at_block_begin(block):
                parameter.replace_all_uses_with(constant.clone().operation.result)


def _splice(op: Operation, block: Any, arguments: list[Value]) -> list[Operation]:
    """Puts the block's operations in the place of `op`, and returns them."""
    for parameter, argument in zip(block.arguments, arguments, strict=True):
        parameter.replace_all_uses_with(argument)
    *moved, terminator = mlir.operations(block)
    for each in moved:
        each.move_before(op)
    mlir.replace(op, list(terminator.operands))
    return moved
