"""Specialises a program with symbolic sizes to the shapes of its inputs."""

import io
import re
from collections.abc import Sequence

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.function import edit
from pjrtctx._compiler.ir.mlir import Module, ir, xla
from pjrtctx._errors import ArgumentError, CompileError

# JAX's own assertions name the constraint that failed.
_ASSERTION = re.compile(r"Input shapes do not match.*?(?=\s*Please see|\n|$)")


def specialize(module: Module, shapes: Sequence[Sequence[int]]) -> Module:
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
