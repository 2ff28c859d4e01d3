"""Describes a value as a strided view of an earlier one, so that a kernel can read it in place."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.mlir import Operation, Value

Run = tuple[int, int]  # a size above 1, and its stride in elements


class View(NamedTuple):
    """Each axis is some runs, from the outermost in. A repeated head has two, for example."""

    base: Value
    start: int
    axes: list[list[Run]]
    scale: float = 1

    @staticmethod
    def whole(value: Value) -> "View":
        shape = value.type.shape
        runs = ((size, math.prod(shape[at + 1 :])) for at, size in enumerate(shape))
        return View(value, 0, [[run] * (run[0] > 1) for run in runs])

    @staticmethod
    def of(value: Value, widens: bool = False, scales: bool = False) -> "View":
        """It can also look through a conversion from a narrow float, and a constant factor."""
        op = mlir.producer(value)
        name = op.name.removeprefix("stablehlo.") if op else ""
        if op and name in ("transpose", "reshape", "slice", "broadcast_in_dim"):
            return View.of(op.operands[0], widens, scales).moved(op) or View.whole(value)
        if op and name == "convert" and widens and arrays.has_type(op.operands[0], "f16", "bf16"):
            return View.of(op.operands[0])
        if op and name == "multiply" and scales and (factor := arrays.splat(op.operands[1])):
            return View.of(op.operands[0], widens)._replace(scale=factor)
        return View.whole(value)

    def transposed(self, order: Sequence[int]) -> "View":
        return self._replace(axes=[self.axes[n] for n in order])

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """Returns None if the new axes cut across the runs."""
        runs: list[Run] = []
        for size, stride in (run for axis in self.axes for run in axis):
            if runs and runs[-1][1] == size * stride:
                size *= runs.pop()[0]
            runs.append((size, stride))
        axes: list[list[Run]] = []
        for lack in shape:
            axes.append([])
            while lack > 1:
                size, stride = runs.pop(0)
                if max(size, lack) % (part := min(size, lack)):
                    return None
                axes[-1].append((part, stride * size // part))
                runs[:0] = [(size // part, stride)] * (size > part)
                lack //= part
        return self._replace(axes=axes)

    def strides(self, shape: Sequence[int]) -> list[int] | None:
        """Returns a stride for each axis of another shape, if there is one."""
        view = self.reshaped(shape)
        if view is None or max(map(len, view.axes)) > 1:
            return None
        return [runs[0][1] if runs else 1 for runs in view.axes]

    def moved(self, op: Operation) -> "View | None":
        """Returns the view after a transpose, a reshape, a broadcast or a slice."""
        name, shape = op.name.removeprefix("stablehlo."), op.result.type.shape
        if name == "transpose":
            return self.transposed(arrays.listed(op, "permutation"))
        if name == "reshape":
            return self.reshaped(shape)
        if name == "broadcast_in_dim":
            own = dict(zip(arrays.listed(op, "broadcast_dimensions"), self.axes, strict=True))
            axes = [own.get(at) or [(size, 0)] * (size > 1) for at, size in enumerate(shape)]
            return self._replace(axes=axes)
        start, axes = self.start, list(self.axes)
        firsts, steps = arrays.listed(op, "start_indices"), arrays.listed(op, "strides")
        for at, (size, old) in enumerate(zip(shape, op.operands[0].type.shape, strict=True)):
            if size != old:
                if len(axes[at]) > 1:
                    return None
                start += firsts[at] * (stride := axes[at][0][1])
                axes[at] = [(size, stride * steps[at])] * (size > 1)
        return self._replace(start=start, axes=axes)
