"""Symbolic sizes: ONNX's names, and JAX's expressions such as `2*b + 1` or `floordiv(n, 2)`."""

import ast
import operator
import re
from collections.abc import Iterable, Mapping
from functools import partial, reduce
from typing import Any

from pjrtctx._compiler.contract import Term, evaluate
from pjrtctx._types.errors import ArgumentError
from pjrtctx._types.spec import ANY_RANK, Name, TensorSpec

MAX_SIZE = 2**31 - 1  # a program holds a size in an int32
MAX_EXPRESSION = 500  # characters
MAX_POWER = 8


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
            "as a keyword or with --dim, or give it buckets"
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
    return value_of(size, dims) if isinstance(size, str) else size


def value_of(size: str, dims: Mapping[str, int]) -> int:
    if isinstance(size, Name):
        return operator.index(dims[size])
    try:
        terms: list[Term] = []
        text = size[:MAX_EXPRESSION].replace("^", "**")
        last = _add_terms(terms, list(dims), ast.parse(text, mode="eval").body)
        value = int(evaluate(terms, list(map(operator.index, dims.values())))[last])
        if abs(value) > MAX_SIZE:
            raise OverflowError(f"it is over {MAX_SIZE}")
    except (SyntaxError, TypeError, ValueError, ArithmeticError) as error:
        raise ArgumentError(f"cannot work out the size {size} for {dict(dims)}: {error}") from None
    return value


def _add_terms(terms: list[Term], names: list[str], node: ast.expr) -> int:
    """Appends the terms of an expression, and returns the index of its value."""

    def add(operation: str, *operands: int) -> int:
        terms.append(Term(operation, operands))
        return len(terms) - 1

    inner = partial(_add_terms, terms, names)
    match node:
        case ast.Constant(int(number)):
            return add("number", number)
        case ast.Name(name):
            return add("size", names.index(name))
        case ast.UnaryOp(ast.USub(), operand):
            return add("mul", add("number", -1), inner(operand))
        case ast.BinOp(left, ast.Sub(), right):
            return add("add", inner(left), inner(ast.UnaryOp(ast.USub(), right)))
        case ast.BinOp(left, ast.Add() | ast.Mult() as how, right):
            return add("add" if isinstance(how, ast.Add) else "mul", inner(left), inner(right))
        case ast.BinOp(ast.Name() | ast.Call() as base, ast.Pow(), ast.Constant(int(power))):
            if ast.dump(base).count("Pow") < 3 and 0 < power <= MAX_POWER:
                return reduce(partial(add, "mul"), [inner(base)] * power)
        case ast.Call(ast.Name("floordiv" | "mod" | "max" | "min" as name), operands):
            return add(name, *map(inner, operands))
    raise ValueError("it is not an expression of sizes")
