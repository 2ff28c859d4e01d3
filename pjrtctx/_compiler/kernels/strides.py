"""Describes a value as a strided view of an earlier one, so that a kernel can read it in place."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.mlir import Value


class View(NamedTuple):
    base: Value
    start: int
    shape: list[int]
    strides: list[int]  # in elements

    @staticmethod
    def of(value: Value) -> "View":
        shape = value.type.shape
        whole = View(value, 0, shape, [math.prod(shape[at + 1 :]) for at in range(len(shape))])
        op = mlir.producer(value, "stablehlo.transpose", "stablehlo.reshape", "stablehlo.slice")
        if op is None:
            return whole
        inner = View.of(op.operands[0])
        if op.name == "stablehlo.transpose":
            return inner.transposed(arrays.listed(op, "permutation"))
        if op.name == "stablehlo.reshape":
            return inner.reshaped(shape) or whole
        start = inner.start + sum(
            a * b for a, b in zip(arrays.listed(op, "start_indices"), inner.strides, strict=True)
        )
        strides = [a * b for a, b in zip(arrays.listed(op, "strides"), inner.strides, strict=True)]
        return View(inner.base, start, shape, strides)

    def transposed(self, order: Sequence[int]) -> "View":
        return self._replace(
            shape=[self.shape[n] for n in order], strides=[self.strides[n] for n in order]
        )

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """Returns None if the new axes have no strides."""
        runs: list[list[int]] = []  # the size and the stride of each run of axes that could be one
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size > 1 and runs and runs[-1][1] == size * stride:
                runs[-1] = [runs[-1][0] * size, stride]
            elif size > 1:
                runs.append([size, stride])
        strides = []
        for size in shape:
            if size > 1:
                runs[0][0], rest = divmod(runs[0][0], size)
                if rest:
                    return None
            strides.append(math.prod(runs[0]) if size > 1 else 1)
            runs = runs[1:] if runs and runs[0][0] == 1 else runs
        return self._replace(shape=list(shape), strides=strides)
