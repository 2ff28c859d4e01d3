"""Makes a call in a partitioned program once, on the first device, with whole arrays."""

from collections.abc import Callable

import numpy as np

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.mlir import Module, Operation, Type, Value, ir, sdy, stablehlo
from pjrtctx._compiler.legalize import entry

MakeCall = Callable[[list[Value]], Operation]

MESH, AXIS = "pjrtctx_mesh", "all"
FIRST_CHANNEL = 2**30  # far from the program's own


def only(
    module: Module, make_call: MakeCall, operands: list[Value], types: list[Type]
) -> Operation:
    """An operation whose results every device has."""
    if not mlir.walk(module, "sdy.mesh"):
        call = make_call(operands)
        call.attributes["mhlo.sharding"] = ir.StringAttr.get("{maximal device=0}")
        return call
    # Shardy keeps such a mark only on JAX's own callbacks, so the choice is written out.
    _, count = entry.device_counts(module)
    if MESH not in ir.SymbolTable(module.operation):
        with ir.InsertionPoint.at_block_begin(module.body):
            mesh = ir.Attribute.parse(f'#sdy.mesh<["{AXIS}"={count}]>')
            mlir.create("sdy.mesh", [], [], sym_name=ir.StringAttr.get(MESH), mesh=mesh)
    attributes = {
        "in_shardings": _whole(mlir.types(operands)),
        "out_shardings": _whole(types),
        "manual_axes": sdy.ManualAxesAttr.get([ir.StringAttr.get(AXIS)]),
    }
    manual = ir.Operation.create("sdy.manual_computation", types, operands, attributes, regions=1)
    body = manual.regions[0].blocks.append(*mlir.types(operands))
    with ir.InsertionPoint(body):
        device = mlir.create("stablehlo.partition_id", [], [ir.Type.parse("tensor<ui32>")]).result
        is_first = mlir.compare("EQ", device, mlir.constant(0, device.type))
        choice = ir.Operation.create("stablehlo.if", types, [is_first], regions=2)
        with ir.InsertionPoint(choice.regions[0].blocks.append()):
            mlir.create("stablehlo.return", list(make_call(list(body.arguments)).results), [])
        with ir.InsertionPoint(choice.regions[1].blocks.append()):
            mlir.create("stablehlo.return", list(map(_zeros, types)), [])
        channel = FIRST_CHANNEL + len(mlir.walk(module, "stablehlo.all_reduce"))
        sums = [_sum(value, count, channel + n) for n, value in enumerate(choice.results)]
        mlir.create("sdy.return", sums, [])
    return manual.operation


def _whole(types: list[Type]) -> ir.Attribute:
    each = (f"<@{MESH}, [{', '.join(['{}'] * type.rank)}]>" for type in types)
    return ir.Attribute.parse(f"#sdy.sharding_per_value<[{', '.join(each)}]>")


def _zeros(type: Type) -> Value:
    """Adding a negative zero changes no number, not even a negative zero."""
    real = ir.RankedTensorType.get(type.shape, ir.F32Type.get())
    return mlir.convert(mlir.constant(-0.0, real), type)


def _sum(value: Value, count: int, channel: int) -> Value:
    attributes = {
        "replica_groups": ir.DenseElementsAttr.get(np.arange(count, dtype=np.int64)[None]),
        "channel_handle": stablehlo.ChannelHandle.get(channel, 1),
        "use_global_device_ids": ir.UnitAttr.get(),
    }
    reduce = ir.Operation.create(
        "stablehlo.all_reduce", [value.type], [value], attributes, regions=1
    )
    scalar = ir.RankedTensorType.get([], value.type.element_type)
    with ir.InsertionPoint(block := reduce.regions[0].blocks.append(scalar, scalar)):
        mlir.create("stablehlo.return", [mlir.elementwise("add", *block.arguments)], [])
    return reduce.result
