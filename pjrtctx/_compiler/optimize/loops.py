"""Lets a loop's body use directly what the loop only carries, such as weights."""

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.mlir import Operation, ir


def apply(main: Operation, constants: ConstantAnalysis | None = None) -> None:
    for loop in mlir.walk(main, "stablehlo.while"):  # inner ones first
        condition, body = mlir.body(loop, 0), mlir.body(loop, 1)
        returned = list(mlir.terminator(body).operands)
        unchanged = [at for at, value in enumerate(returned) if value == body.arguments[at]]
        if not unchanged:
            continue
        changing = [at for at in range(len(returned)) if at not in unchanged]
        if not changing:
            continue
        for at in reversed(unchanged):
            loop.results[at].replace_all_uses_with(loop.operands[at])
            for block in (condition, body):
                block.arguments[at].replace_all_uses_with(loop.operands[at])
                block.erase_argument(at)
        mlir.set_returned(body, [mlir.terminator(body).operands[at] for at in changing])
        with ir.InsertionPoint(loop):
            operands = [loop.operands[at] for at in changing]
            narrower = mlir.recreate(loop, operands, mlir.types(operands))
        for at, result in zip(changing, narrower.results, strict=True):
            loop.results[at].replace_all_uses_with(result)
        loop.erase()
