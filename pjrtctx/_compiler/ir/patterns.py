"""A small matcher for trees of StableHLO operations.

    Op("sqrt", Op("multiply", "x", "x", name="square"))

matches the square root of a square, and captures the values `x` and `square`.
"""

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.mlir import Value

Captures = dict[str, Value]

_COMMUTATIVE = {f"stablehlo.{name}" for name in ("add", "multiply", "maximum", "minimum")}


class Op:
    """Matches a value that one of `kinds`, such as "add|subtract", makes from `operands`.

    An operand is another pattern, or a name that captures any value. A name that occurs twice
    must capture the same value twice. Operands that are not listed match anything.
    """

    def __init__(self, kinds: str, *operands: "Op | str", name: str | None = None) -> None:
        self.kinds = tuple(f"stablehlo.{kind}" for kind in kinds.split("|"))
        self._operands, self._name = operands, name

    def match(self, value: Value, known: Captures | None = None) -> Captures | None:
        if (op := mlir.producer(value, *self.kinds)) is None:
            return None
        operands = list(op.operands)
        for order in (operands, operands[::-1]) if op.name in _COMMUTATIVE else (operands,):
            found = _match(self._name, value, known or {}) if self._name else known or {}
            for pattern, operand in zip(self._operands, order, strict=False):
                found = None if found is None else _match(pattern, operand, found)
            if found is not None:
                return found
        return None


def _match(pattern: Op | str, value: Value, known: Captures) -> Captures | None:
    if isinstance(pattern, Op):
        return pattern.match(value, known)
    return {**known, pattern: value} if known.get(pattern, value) == value else None
