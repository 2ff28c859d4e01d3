"""Gives reducers and the like their own copy of what they use from outside, as XLA requires.

Removing common subexpressions makes them share what they compute from constants.
"""

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.constants import CONTROL_FLOW, operations_in_order
from pjrtctx._compiler.ir.mlir import Operation, ir


def close(main: Operation) -> None:
    for op in operations_in_order(main):
        if len(op.regions) and op.name not in CONTROL_FLOW:
            *pending, _ = mlir.walk(op)
            inside = {value for each in pending for value in each.results}
            while pending:
                user = pending.pop()
                for index, operand in enumerate(user.operands):
                    if (source := mlir.producer(operand)) and operand not in inside:
                        with ir.InsertionPoint(user):
                            pending.append(copy := source.clone().operation)
                        user.operands[index] = copy.results[operand.result_number]
                        inside.update(copy.results)
