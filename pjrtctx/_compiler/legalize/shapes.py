"""Specialises a program with symbolic sizes to the shapes of its inputs."""

import io
import re
from collections.abc import Sequence

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.function import edit
from pjrtctx._compiler.ir.mlir import Module, Operation, Type, ir, stablehlo, xla
from pjrtctx._types.errors import ArgumentError, CompileError

# JAX's own assertions name the constraint that failed.
_ASSERTION = re.compile(r"Input shapes do not match.*?(?=\s*Please see|\n|$)")


def specialize(module: Module, shapes: Sequence[Sequence[int]]) -> Module:
    _check_bounds(module, shapes)
    drop_bounds(module)
    for op in mlir.walk(module, "stablehlo.composite"):  # whose callee would not be refined
        open_composite(op)
    with edit(mlir.functions(module)["main"]) as main, main.at_start():
        for shape in shapes:  # each goes from the front to the back
            symbolic, attributes = main.inputs[0].type, main.input_attributes[0]
            static = main.add_input(ir.RankedTensorType.get(shape, symbolic.element_type))
            main.input_attributes[-1] = attributes
            main.replace_input(0, mlir.convert(static, symbolic))
    try:
        return _refine(module)
    except RuntimeError as error:
        words = str(error)[: mlir.MAX_DIAGNOSTIC]
    # An operation may object to the shapes before the assertions are checked.
    _keep_only_assertions(module)
    try:
        _refine(module)
    except RuntimeError as error:
        if assertion := _ASSERTION.search(str(error)):
            raise ArgumentError(assertion[0]) from None
    raise CompileError(f"the program cannot take the shapes {shapes}: {words}")


def open_composite(op: Operation) -> None:
    """Replaces a composite by the CHLO operation that it stands for, or else by a call."""
    name, types = op.attributes["name"].value, mlir.types(op.results)
    attributes = {each.name: each.attr for each in mlir.attribute(op, "composite_attributes") or ()}
    if name != "chlo.erf" and (name != "chlo.top_k" or "k" not in attributes):
        name, attributes = "func.call", {"callee": op.attributes["decomposition"]}
    with ir.InsertionPoint(op):
        opened = mlir.create(name, list(op.operands), types, **attributes)
    mlir.replace(op, list(opened.results))


def bounds(type: Type) -> list[int]:
    """The bound of each axis, which is negative for an axis that has none."""
    encoding = getattr(type, "encoding", None)
    is_bounded = encoding is not None and stablehlo.TypeExtensions.isinstance(encoding)
    return list(stablehlo.TypeExtensions(encoding).bounds) if is_bounded else []


def _check_bounds(module: Module, shapes: Sequence[Sequence[int]]) -> None:
    inputs = mlir.body(mlir.functions(module)["main"]).arguments
    for position, (value, shape) in enumerate(zip(inputs, shapes, strict=True)):
        for axis, (size, bound) in enumerate(zip(shape, bounds(value.type), strict=False)):
            if 0 <= bound < size:
                raise ArgumentError(
                    f"axis {axis} of input {position} has the size {size}, "
                    f"and the program's bound for it is {bound}"
                )


def drop_bounds(module: Module) -> None:
    """Refinement leaves a bounded type dynamic."""
    for op in mlir.walk(module):  # inner ones first, so a function follows its body
        blocks = [block for region in op.regions for block in region]
        for value in (*op.results, *(each for block in blocks for each in block.arguments)):
            if bounds(value.type):
                value.set_type(ir.RankedTensorType.get(value.type.shape, value.type.element_type))
        if op.name == "func.func":
            values = blocks[0].arguments, mlir.terminator(blocks[0]).operands
            type = ir.FunctionType.get(*map(mlir.types, values))
            op.attributes["function_type"] = ir.TypeAttr.get(type)


def _refine(module: Module) -> Module:
    with io.BytesIO() as bytecode:
        module.operation.write_bytecode(bytecode)
        return ir.Module.parse(
            xla.refine_polymorphic_shapes(bytecode.getvalue(), enable_shardy=True)
        )


def _keep_only_assertions(module: Module) -> None:
    with edit(mlir.functions(module)["main"]) as main:
        main.outputs, main.output_attributes = [], []
    for op in reversed(mlir.operations(main.block)[:-1]):
        asserts = op.name == "stablehlo.custom_call" and mlir.target(op) == "shape_assertion"
        if not asserts:
            mlir.erase_unused(op)
    mlir.run_passes(module, "symbol-dce")
