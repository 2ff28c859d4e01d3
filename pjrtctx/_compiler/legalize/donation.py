"""Pairs each donated input with an output that can take over its memory."""

from collections.abc import Collection, Sequence
from typing import Any

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.function import edit
from pjrtctx._compiler.ir.mlir import Module
from pjrtctx._compiler.legalize import entry

_ALIAS, _DONOR = "tf.aliasing_output", "jax.buffer_donor"


def mark(
    module: Module,
    donate: Collection[int],
    never: Collection[int],
    pairs: Sequence[Any] = (),
) -> tuple[int, ...]:
    """Returns the positions that `donate` or the program's own attributes give up."""
    with edit(mlir.functions(module)["main"]) as main:
        # The pairs are made afresh, because XLA aborts on one that does not fit.
        wishes = dict.fromkeys(donate) | dict(pairs)
        for position, attributes in enumerate(main.input_attributes):
            alias, donor = attributes.pop(_ALIAS, None), attributes.pop(_DONOR, None)
            if (alias is not None or getattr(donor, "value", False)) and position not in never:
                wishes[position] = getattr(alias, "value", None)

        if entry.device_counts(module)[1] > 1:  # only XLA knows which parts will be alike
            for position in wishes:
                main.input_attributes[position][_DONOR] = mlir.ir.BoolAttr.get(True)
            return tuple(sorted(wishes))

        inputs = main.inputs
        free = {position: value.type for position, value in enumerate(main.outputs)}
        for position in sorted(wishes, key=lambda position: (wishes[position] is None, position)):
            fitting = [output for output, type in free.items() if type == inputs[position].type]
            if fitting:
                output = next((each for each in fitting if each == wishes[position]), fitting[0])
                main.input_attributes[position][_ALIAS] = mlir.integer(output, 32)
                del free[output]
    return tuple(sorted(wishes))
