"""Gives `main` the plain form that drivers launch: row-major arrays in, row-major arrays out."""

import math

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.function import Function, edit
from pjrtctx._compiler.ir.mlir import Module, Type, Value, ir
from pjrtctx._types.dtypes import BY_MLIR
from pjrtctx._types.errors import CompileError
from pjrtctx._types.spec import Signature, TensorSpec

MAX_RANK = 64  # NumPy's
MAX_BYTES = 2**60

# These ask for other layouts or memories, which a read through a pointer would get wrong.
_PLACEMENT_ATTRIBUTES = ("mhlo.layout_mode", "mhlo.memory_kind")
_PLACEMENT_PREFIX = "mhlo.xla_entry_computation_"


def normalize(module: Module, platform_index: int | None) -> None:
    for name in mlir.attributes(module.operation):
        if name.startswith(_PLACEMENT_PREFIX):
            del module.operation.attributes[name]
    with edit(mlir.functions(module)["main"]) as main:
        if platform_index is not None:
            _fix_platform(main, platform_index)
        _remove_tokens(main)
        _flatten_tuple_results(main)
        for attributes in (*main.input_attributes, *main.output_attributes):
            for name in _PLACEMENT_ATTRIBUTES:
                attributes.pop(name, None)


def signature(module: Module) -> Signature:
    """A size that the program leaves open is "?"."""
    functions = mlir.functions(module)
    main = Function(functions["main"])
    inputs = (
        spec(_source_name(value, functions) or f"arg{position}", value.type)
        for position, value in enumerate(main.inputs)
    )
    outputs = (spec(f"result.{n}", value.type) for n, value in enumerate(main.outputs))
    replicas, partitions = device_counts(module)
    stacked = [
        tuple(s._replace(shape=(replicas, *s.shape)) if replicas > 1 else s for s in specs)
        for specs in (inputs, outputs)
    ]
    return Signature(stacked[0], stacked[1], (), replicas * partitions, replicas > 1)


def device_counts(module: Module) -> tuple[int, int]:
    """The program's replicas and partitions."""
    counts = (mlir.attribute(module.operation, f"mhlo.num_{n}") for n in ("replicas", "partitions"))
    replicas, partitions = (1 if count is None else ir.IntegerAttr(count).value for count in counts)
    if min(replicas, partitions) != 1:
        raise CompileError(f"a program cannot have {replicas} replicas of {partitions} partitions")
    return replicas, partitions


def _fix_platform(main: Function, index: int) -> None:
    if not main.inputs or str(main.inputs[0].type) not in ("tensor<i32>", "tensor<i64>"):
        raise CompileError("the export lists several platforms, but takes no platform index")
    with main.at_start():
        main.replace_input(0, mlir.constant(index, main.inputs[0].type))


def _remove_tokens(main: Function) -> None:
    """Tokens order effects across runs, which a device's queue does anyway."""
    for position, value in reversed(list(enumerate(main.inputs))):
        if mlir.is_token(value.type):
            with main.at_start():
                token = mlir.create("stablehlo.after_all", [], [value.type]).result
            main.replace_input(position, token)
    for position, value in reversed(list(enumerate(main.outputs))):
        if mlir.is_token(value.type):
            main.remove_output(position)


def _flatten_tuple_results(main: Function) -> None:
    if len(main.outputs) == 1 and isinstance((packed := main.outputs[0]).type, ir.TupleType):
        main.remove_output(0)
        with main.at_end():
            for index, type in enumerate(mlir.tuple_types(packed.type)):
                at = mlir.integer(index, 32)
                element = mlir.create("stablehlo.get_tuple_element", [packed], [type], index=at)
                main.add_output(element.result)


def _source_name(value: Value, functions: dict[str, mlir.Operation]) -> str | None:
    """The exporter's name for an input. JAX leaves it on the function that `main` wraps."""
    if isinstance(value.location, ir.NameLoc):
        return str(value.location.name_str)
    for use in value.uses:
        user = use.owner.operation
        if user.name == "func.call" and "jax_export_main" in user.attributes["callee"].value:
            wrapped = mlir.body(functions[user.attributes["callee"].value])
            return _source_name(wrapped.arguments[use.operand_number], functions)
    return None


def spec(name: str, type: Type) -> TensorSpec:
    element = isinstance(type, ir.RankedTensorType) and BY_MLIR.get(str(type.element_type))
    if not element:
        raise CompileError(f"{name} is a {type}, which no NumPy array can hold")
    shape = tuple("?" if type.is_dynamic_dim(axis) else n for axis, n in enumerate(type.shape))
    size = math.prod(n for n in shape if isinstance(n, int) and n) * element.dtype.itemsize
    if len(shape) > MAX_RANK or size > MAX_BYTES:
        raise CompileError(f"{name} is a {type}, which is too large for a NumPy array")
    return TensorSpec(name, shape, element.dtype)
