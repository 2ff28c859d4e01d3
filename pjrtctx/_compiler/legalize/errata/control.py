"""Errata for loops and other operations with regions."""

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.constants import CONTROL_FLOW
from pjrtctx._compiler.ir.mlir import Operation, ir
from pjrtctx._compiler.ir.patterns import Op
from pjrtctx._types.errors import CompileError

_COMPARISON, _INCREMENT = Op("compare", "counter"), Op("add", "counter", "step")
_NOT_IN_COMPARATORS = ("reduce", "reduce_window", "map", "scatter", "dynamic_update_slice", "while")
_REMEDY = "A newer compiler may take it: on a CPU, try Context(plugins={'cpu': 'jaxlib'})"


def hide_trip_count(loop: Operation) -> None:
    """Leaves alone the loops that count in ones, which XLA counts rightly and optimises well."""
    condition, body = (mlir.terminator(mlir.body(loop, region)) for region in (0, 1))
    compared = _COMPARISON.match(condition.operands[0])
    if compared and compared["counter"].owner == mlir.body(loop):
        at = compared["counter"].arg_number
        added = _INCREMENT.match(body.operands[at], {"counter": mlir.body(loop, 1).arguments[at]})
        if added and arrays.splat(added["step"]) == 1:
            return
    with ir.InsertionPoint(condition):
        # XLA counts again after it has removed the barriers, so one alone would not do.
        more = condition.operands[0]
        true = mlir.elementwise("optimization_barrier", mlir.constant("true", more.type))
        condition.operands[0] = mlir.elementwise("and", more, true)


def refuse_complex_comparator(sort: Operation) -> None:
    for op in mlir.walk(sort, *(f"stablehlo.{name}" for name in _NOT_IN_COMPARATORS)):
        raise CompileError(
            f"this compiler crashes on a stablehlo.sort whose comparator has a {op.name}. "
            f"Compute the keys before the sort. {_REMEDY}"
        )


def refuse_effect_in_reducer(op: Operation) -> None:
    parent = op.parent.operation
    while parent.name in CONTROL_FLOW:
        parent = parent.parent.operation
    if parent.name.startswith("stablehlo."):
        raise CompileError(f"XLA crashes on a {op.name} inside a {parent.name}; move it outside")


def refuse_dynamic_size(op: Operation) -> None:
    if op.name == "stablehlo.while":
        affected = len(op.operands) == 1
    else:
        affected = any(arrays.listed(op, "padding"))
    if affected and not getattr(op.operands[0].type, "has_static_shape", True):
        raise CompileError(
            f"this compiler gets a {op.name} over {op.operands[0].type} wrong, because a size is "
            f"set while the program runs. Use static shapes and a mask. {_REMEDY}"
        )
