"""Points each bound custom call at the host handler.

`main` gets one more input, the number of the run, which every such call takes first. A call with
side effects also returns it for the next one to take: XLA keeps no order that data does not force.
"""

from collections.abc import Collection
from typing import Any

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.constants import CONTROL_FLOW
from pjrtctx._compiler.ir.function import edit
from pjrtctx._compiler.ir.mlir import Module, Operation, Value, ir, sdy
from pjrtctx._compiler.legalize import entry, first_device
from pjrtctx._compiler.sites import HOST_HANDLER, PADDED, Site, widened
from pjrtctx._types.dtypes import BY_DTYPE
from pjrtctx._types.errors import CompileError

_CARRIERS = (*CONTROL_FLOW, "sdy.manual_computation")


def bind(module: Module, names: Collection[str]) -> tuple[Site, ...]:
    calls = [op for op in mlir.custom_calls(module) if mlir.target(op) in names]
    if not calls:
        return ()
    main = mlir.functions(module)["main"]
    binder = _Binder({each for call in calls for each in _enclosing(call, main)}, module)
    with edit(main) as function:
        binder.thread(function.block, function.add_input(ir.Type.parse("tensor<i64>")))
        function.reread_outputs()
    return tuple(binder.sites)


def _enclosing(call: Operation, main: Operation) -> list[Operation]:
    """The call, and the loops and branches around it."""
    chain = [call]
    while (parent := chain[-1].parent.operation) != main:
        if parent.name not in _CARRIERS:
            raise CompileError(
                f"the callback {mlir.target(call)!r} is inside a {parent.name}; "
                "a callback can only be in functions, loops and branches"
            )
        chain.append(parent)
    return chain


class _Binder:
    def __init__(self, involved: set[Operation], module: Module) -> None:
        self._involved, self._module = involved, module
        self._per_device = entry.device_counts(module)[1] == 1  # or inside a shard_map
        self.sites: list[Site] = []

    def thread(self, block: Any, run: Value) -> Value:
        """Passes `run` through the block's callbacks, and returns what comes out."""
        for op in [op for op in mlir.operations(block) if op in self._involved]:
            with ir.InsertionPoint(op):
                if op.name == "stablehlo.custom_call":
                    run = self._call(op, run)
                elif op.name == "sdy.manual_computation":
                    run = self._carry_to_each_device(op, run)
                else:
                    run = self._carry(op, run)
        return run

    def _carry(self, op: Operation, run: Value) -> Value:
        loops = op.name == "stablehlo.while"
        operands, types = [*op.operands, *[run] * loops], [*mlir.types(op.results), run.type]
        wider = mlir.recreate(op, operands, types)
        for index, region in enumerate(wider.regions):
            block = region.blocks[0]
            first = block.add_argument(run.type, ir.Location.unknown()) if loops else run
            last = self.thread(block, first)
            returned = list(mlir.terminator(block).operands)
            if not loops or index == 1:
                if loops and last == first:  # or what follows would not wait for the condition's
                    with ir.InsertionPoint.at_block_terminator(block):
                        last = mlir.elementwise("maximum", last, mlir.constant(0, last.type))
                returned.append(last)
            elif last != first:  # XLA would skip a condition whose outcome it can work out
                with ir.InsertionPoint.at_block_terminator(block):
                    valid = mlir.compare("GE", last, mlir.constant(0, last.type))
                    returned = [mlir.elementwise("and", returned[0], valid)]
            mlir.set_returned(block, returned)
        *results, run = wider.results
        mlir.replace(op, results)
        return run

    def _carry_to_each_device(self, op: Operation, run: Value) -> Value:
        wider = mlir.recreate(op, [*op.operands, run], [*mlir.types(op.results), run.type])
        for name in ("in_shardings", "out_shardings"):
            listed = sdy.TensorShardingPerValueAttr(op.attributes[name]).shardings
            whole = ir.Attribute.parse(f"#sdy.sharding<{_mesh_of(op)}, []>")
            wider.attributes[name] = sdy.TensorShardingPerValueAttr.get([*listed, whole])
        block, outer, self._per_device = mlir.body(wider), self._per_device, True
        last = self.thread(block, block.add_argument(run.type, ir.Location.unknown()))
        mlir.set_returned(block, [*mlir.terminator(block).operands, last])
        self._per_device = outer
        *results, run = wider.results
        mlir.replace(op, results)
        return run

    def _call(self, op: Operation, run: Value) -> Value:
        name = mlir.target(op)
        ordered = getattr(mlir.attribute(op, "has_side_effect"), "value", False)
        packed = len(op.results) == 1 and isinstance(op.result.type, ir.TupleType)
        wanted = mlir.tuple_types(op.result.type) if packed else mlir.types(op.results)
        operands = [value for value in op.operands if not mlir.is_token(value.type)]
        types = [type for type in wanted if not mlir.is_token(type)]
        site = Site(
            name,
            tuple(entry.spec(f"operand {n} of {name}", v.type) for n, v in enumerate(operands)),
            tuple(entry.spec(f"result {n} of {name}", type) for n, type in enumerate(types)),
            ordered,
            PADDED in op.attributes,
        )
        operands = [run, *(mlir.convert(v, _whole_bytes(v.type)) for v in operands)]
        types = [*[run.type] * ordered, *map(_whole_bytes, types)]
        number = mlir.integer(len(self.sites))
        self.sites.append(site)

        def make_call(values: list[Value]) -> Operation:
            call = mlir.ffi_call(HOST_HANDLER, values, types, site=number)
            call.attributes["has_side_effect"] = ir.BoolAttr.get(ordered)
            return call

        if self._per_device:
            call = make_call(operands)
        else:
            call = first_device.only(self._module, make_call, operands, types)
        arrays = iter(list(call.results)[ordered:])
        results = [
            mlir.create("stablehlo.after_all", [], [type]).result
            if mlir.is_token(type)
            else mlir.convert(next(arrays), type)
            for type in wanted
        ]
        if packed:
            results = [mlir.create("stablehlo.tuple", results, [op.result.type]).result]
        mlir.replace(op, results)
        return call.results[0] if ordered else run


def _mesh_of(manual: Operation) -> Any:
    names = ("in_shardings", "out_shardings")
    every = (
        s for n in names for s in sdy.TensorShardingPerValueAttr(manual.attributes[n]).shardings
    )
    if (first := next(every, None)) is None:
        raise CompileError("a shard_map with a callback needs an argument or a result")
    return sdy.TensorShardingAttr(first).mesh_or_ref


def _whole_bytes(type: mlir.Type) -> mlir.Type:
    element = BY_DTYPE[widened(entry.spec("", type).dtype)]
    return ir.RankedTensorType.get(type.shape, ir.Type.parse(element.mlir))
