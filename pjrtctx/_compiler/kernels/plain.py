"""Hands the calls that operators make by name to the kernels that have no epilogue."""

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.mlir import Operation, Value, ir
from pjrtctx._compiler.kernels import call
from pjrtctx._kernels import plain
from pjrtctx._kernels.native import RESERVED_PREFIX
from pjrtctx._types.dtypes import BY_MLIR
from pjrtctx._types.errors import CompileError


def rewrite(op: Operation, constants: ConstantAnalysis) -> None:
    """A file may hold such a call too, so its parameters are worked out from its types."""
    target = mlir.target(op)
    if (name := target.removeprefix(plain.PREFIX)) == target or name not in plain.KERNELS:
        return
    try:
        options = {x.name: int(x.attr.value) for x in op.attributes["mhlo.backend_config"]}
        numbers, results = plain.described(name, list(map(_spec, op.operands)), **options)
    except (ValueError, TypeError, LookupError, AttributeError):
        results = []
    if not results or results != list(map(_spec, op.results)):
        raise CompileError(f"the custom call name {target} is reserved")
    with ir.InsertionPoint(op):
        operands = [call.constant(numbers), *op.operands]
        made = mlir.ffi_call(RESERVED_PREFIX + name, operands, mlir.types(op.results))
    mlir.replace(op, list(made.results))


def _spec(value: Value) -> plain.Spec:
    return plain.Spec(tuple(value.type.shape), BY_MLIR[str(value.type.element_type)].dtype)
