"""Editing a function's inputs and outputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.mlir import Operation, Type, Value, ir

Attributes = dict[str, Any]  # the attributes of one input or output


class Function:
    """Keeps the block, the return, the type and the attributes of a `func.func` in step."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self.block = mlir.body(operation)
        self.reread_outputs()
        self.input_attributes = self._read_attributes("arg_attrs", len(self.inputs))
        self.output_attributes = self._read_attributes("res_attrs", len(self.outputs))

    def reread_outputs(self) -> None:
        """For when operations that made them were replaced."""
        self.outputs: list[Value] = list(mlir.terminator(self.block).operands)

    @property
    def inputs(self) -> list[Value]:
        return list(self.block.arguments)

    def at_start(self) -> Any:
        return ir.InsertionPoint.at_block_begin(self.block)

    def at_end(self) -> Any:
        return ir.InsertionPoint.at_block_terminator(self.block)

    def add_input(self, type: Type) -> Value:
        self.input_attributes.append({})
        return self.block.add_argument(type, ir.Location.unknown())

    def add_output(self, value: Value) -> None:
        self.outputs.append(value)
        self.output_attributes.append({})

    def replace_input(self, position: int, value: Value) -> None:
        """Removes an input, whose uses get `value`."""
        old = self.block.arguments[position]
        old.replace_all_uses_with(value)
        self.outputs = [value if output == old else output for output in self.outputs]
        self.remove_input(old)

    def remove_input(self, unused: Value) -> None:
        del self.input_attributes[position := unused.arg_number]
        self.block.erase_argument(position)

    def remove_output(self, position: int) -> None:
        del self.outputs[position], self.output_attributes[position]

    def _read_attributes(self, name: str, count: int) -> list[Attributes]:
        listed = mlir.attribute(self.operation, name) or [()] * count
        return [{mark.name: mark.attr for mark in attributes} for attributes in listed]

    def _store(self) -> None:
        mlir.set_returned(self.block, self.outputs)
        types = map(mlir.types, (self.inputs, self.outputs))
        own = self.operation.attributes
        own["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))
        for name, attributes in (
            ("arg_attrs", self.input_attributes),
            ("res_attrs", self.output_attributes),
        ):
            own[name] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in attributes])


@contextmanager
def edit(operation: Operation) -> Iterator[Function]:
    function = Function(operation)
    yield function
    function._store()
