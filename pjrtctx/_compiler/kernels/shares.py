"""Recognises the softmax between attention's two matmuls, for our own kernel and for cuDNN's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.mlir import Operation, Value
from pjrtctx._compiler.kernels import live, rows


class Softmax(NamedTuple):
    scores: Value
    key_count: Value | None  # the real one, in a program with ranges
    cleared_rows: list[Value]  # conditions under which a query's result is zero
    clears_nan: bool  # as PyTorch does, for rows in which every key is masked


def softmax_behind(
    value: Value, types: Sequence[str], skips_padding: bool = False
) -> Softmax | None:
    """Goes back from the shares of the values, which may be converted among these types.

    A kernel that `skips_padding` also does without the masks along the other axes.
    """
    key_count, clears_nan, keys, user_count = None, False, value.type.shape[-1:], 1
    cleared_rows: list[Value] = []
    while (op := mlir.producer(value)) and value.type.shape[-1:] == keys:
        if len(set(mlir.users(value))) > user_count:  # the shares must then be stored anyway
            return None
        last, user_count = value.type.rank - 1, 1
        if (scores := rows.softmax_input(value)) is not None:
            scores, sizes = live.masks(scores, [last], -math.inf)
            found = Softmax(scores, sizes.get(last), cleared_rows, clears_nan)
            return found if key_count in {None, found.key_count} else None
        if only_restates(op, types):
            value = op.operands[0]
        elif op.name != "stablehlo.select":
            return None
        elif (mask := live.mask_of(op)) and mask[0] == last and arrays.splat(op.operands[2]) == 0:
            value, key_count = op.operands[1], mask[1]
        elif mask and mask[0] != last and skips_padding:
            value = op.operands[1]
        elif arrays.splat(op.operands[1]) != 0:
            return None
        elif arrays.is_nan_test(test := op.operands[0], op.operands[2]):
            if len(mlir.users(test)) > 1:
                return None
            value, clears_nan, user_count = op.operands[2], True, 2
        elif last not in arrays.varying_axes(op.operands[0]):
            value, cleared_rows = op.operands[2], [*cleared_rows, op.operands[0]]
        else:
            return None
    return None


def only_restates(op: Operation, types: Sequence[str]) -> bool:
    is_kind = op.name in ("stablehlo.convert", "stablehlo.reshape")
    return is_kind and all(arrays.has_type(x, *types) for x in (*op.operands, op.result))
