"""Symbolic sizes: ONNX's names, and JAX's expressions such as `2*b + 1` or `floordiv(n, 2)`."""

import ast
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pjrtctx._types.errors import ArgumentError
from pjrtctx._types.spec import ANY_RANK, Name, TensorSpec

MAX_SIZE = 2**31 - 1  # a program holds a size in an int32
MAX_EXPRESSION = 500  # characters

_OPERATORS: dict[Any, Callable[..., int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.USub: operator.neg,
    ast.Mult: operator.mul,
    ast.Pow: lambda base, power: base ** min(abs(power), 64),
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": max,
    "min": min,
}


def any_in(specs: Iterable[TensorSpec]) -> bool:
    return any(isinstance(size, str) for spec in specs for size in spec.shape)


def variables(specs: Iterable[TensorSpec]) -> list[str]:
    sizes = (size for spec in specs for size in spec.shape if isinstance(size, str))
    return sorted({name for size in sizes for name in names_in(size)})


def names_in(size: int | str) -> list[str]:
    if isinstance(size, Name):
        return [] if size in ANY_RANK else [str(size)]
    return re.findall(r"\b[^\W\d]\w*\b(?!\()", size) if isinstance(size, str) else []


def resolve(specs: tuple[TensorSpec, ...], dims: Mapping[str, int]) -> list[tuple[int, ...]]:
    """The shapes of `specs`, given a value for each variable."""
    if sorted(dims) != (needed := variables(specs)):
        raise ArgumentError(
            f"the model's symbolic sizes are {needed}, not {sorted(dims)}. Give each a value, "
            "as a keyword or with --dim"
        )
    for name, value in dims.items():
        check_size(name, value)
    return [tuple(_size(size, spec, dims) for size in spec.shape) for spec in specs]


def check_size(name: str, value: Any) -> None:
    if not hasattr(value, "__index__") or isinstance(value, bool) or value < 0:
        raise ArgumentError(f"the size {name} must be a natural number, not {value!r}")


def _size(size: int | str, spec: TensorSpec, dims: Mapping[str, int]) -> int:
    if size in ("?", *ANY_RANK):
        raise ArgumentError(f"{spec} has a size without a name, which only an argument can give")
    if isinstance(size, Name):
        return operator.index(dims[size])
    try:
        text = str(size)[:MAX_EXPRESSION].replace("^", "**")
        return _evaluate(ast.parse(text, mode="eval").body, dims)
    except (SyntaxError, KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise ArgumentError(f"cannot work out {spec} for {dict(dims)}: {error}") from None


def _evaluate(node: ast.expr, dims: Mapping[str, int]) -> int:
    match node:
        case ast.Constant(int(value)):
            pass
        case ast.Name(name):
            value = operator.index(dims[name])
        case ast.BinOp(left, op, right):
            value = _OPERATORS[type(op)](_evaluate(left, dims), _evaluate(right, dims))
        case ast.UnaryOp(op, operand):
            value = _OPERATORS[type(op)](_evaluate(operand, dims))
        case ast.Call(ast.Name(name), operands):
            value = _OPERATORS[name](*(_evaluate(each, dims) for each in operands))
        case _:
            raise ValueError("not an expression of sizes")
    if abs(value) > MAX_SIZE:
        raise OverflowError(f"a size is over {MAX_SIZE}")
    return value
