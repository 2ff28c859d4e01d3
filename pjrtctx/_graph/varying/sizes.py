"""Sizes that vary. They behave as integers do, and every comparison leaves a guard behind."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, reduce
from typing import Any

import numpy as np

from pjrtctx._graph.interface import jnp, lax
from pjrtctx._graph.varying.ledger import DATA, Entry, Ledger, NeedsExact

Dim = Any  # an int or a Size
Polynomial = Mapping[tuple[int, ...], int]  # a coefficient for each product of the ledger's terms


def _arithmetic(
    on_arrays: Callable[[Any, Any], Any], on_sizes: Callable[[Dim, Dim], Any], swaps: bool = False
) -> Callable[["Size", Any], Any]:
    def method(size: "Size", other: Any) -> Any:
        if isinstance(other, Size | int | np.integer):
            function, own, other = on_sizes, size, other if isinstance(other, Size) else int(other)
        elif hasattr(other, "dtype") or isinstance(other, float):
            dtype = getattr(other, "dtype", np.float32)
            function, own = on_arrays, size.value.astype(dtype)
        else:
            return NotImplemented
        return function(other, own) if swaps else function(own, other)

    return method


def _polynomial(size: Dim) -> Polynomial:
    return size.polynomial if isinstance(size, Size) else {(): size} if size else {}


def _of(polynomial: Polynomial, *like: Dim) -> Dim:
    terms = {product: factor for product, factor in polynomial.items() if factor}
    return Size(_ledger(*like), terms) if any(terms) else terms.get((), 0)


def _ledger(*sizes: Any) -> Ledger:
    return next(each.ledger for each in sizes if isinstance(each, Size | Real))


def _sum(a: Dim, b: Dim, sign: int = 1) -> Dim:
    total = dict(_polynomial(a))
    for product, factor in _polynomial(b).items():
        total[product] = total.get(product, 0) + sign * factor
    return _of(total, a, b)


def _product(a: Dim, b: Dim) -> Dim:
    total = Counter[tuple[int, ...]]()
    for left, x in _polynomial(a).items():
        for right, y in _polynomial(b).items():
            total[tuple(sorted(left + right))] += x * y
    return _of(total, a, b)


def _exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """Divides one polynomial by another, if that leaves nothing."""

    def leading(size: Dim) -> tuple[tuple[int, ...], int]:
        return max(_polynomial(size).items(), key=lambda item: (len(item[0]), item[0][::-1]))

    (divisor, by), quotient, rest = leading(b), 0, a
    while _polynomial(rest):
        product, factor = leading(rest)
        if factor % by or Counter(divisor) - Counter(product):
            return None
        step = _of({tuple((Counter(product) - Counter(divisor)).elements()): factor // by}, a, b)
        quotient, rest = quotient + step, rest - step * b
    return quotient


def _quotient(a: Dim, b: Dim) -> Dim:
    if not is_same(b, 0) and (exact := _exact_quotient(a, b)) is not None:
        return exact
    if b == 0:
        raise ZeroDivisionError("an integer is divided by zero")
    whole = 0
    if isinstance(b, int):
        parts = {p: f // b for p, f in _polynomial(a).items() if not p or not f % b}
        whole = _of(parts, a)
    rest = a - whole * b
    return whole + (_applied("floordiv", rest, b) if varies(rest, b) else rest // b)


def _remainder(a: Dim, b: Dim) -> Dim:
    return 0 if is_same(a // b * b, a) else _applied("mod", a, b)


def _applied(operation: str, *operands: Any) -> Dim:
    ledger = _ledger(*operands)
    at = ledger.apply(operation, *(term_of(each, ledger) for each in operands))
    return Size(ledger, {(at,): 1})


def _is_natural(size: Dim) -> bool:
    """Returns whether `size >= 0` in this call, and keeps the program from any other outcome."""
    if (certain := _is_surely_natural(size)) is not None:
        return certain
    holds = hint(size) >= 0
    size.ledger.guards[(size if holds else -1 - size).term] = None
    return holds


def _is_surely_natural(size: Dim) -> bool | None:
    if not isinstance(size, Size):
        return bool(size >= 0)
    return True if size.entry.low >= 0 else False if size.entry.high < 0 else None


def _is_equal(a: Dim, b: Dim) -> bool:
    if not isinstance(gap := a - b, Size):
        return bool(gap == 0)
    if gap.entry.low > 0 or gap.entry.high < 0:
        return False
    if hint(gap) == 0:
        return _is_natural(gap) and _is_natural(-gap)
    return not _is_natural(gap * gap - 1)


class Size:
    """A whole number that varies, as a polynomial, so that `(past + new) - past` is `new`."""

    __array_ufunc__ = None  # which makes NumPy leave its operators to us

    def __init__(self, ledger: Ledger, polynomial: Polynomial) -> None:
        self.ledger, self.polynomial = ledger, polynomial

    @cached_property
    def term(self) -> int:
        ledger = self.ledger
        products = (
            reduce(lambda a, b: ledger.apply("mul", a, b), product, ledger.number(factor))
            if factor != 1 or len(product) != 1
            else product[0]
            for product, factor in sorted(self.polynomial.items())
        )
        return reduce(lambda a, b: ledger.apply("add", a, b), products)

    @property
    def entry(self) -> Entry:
        return self.ledger.entries[self.term]

    @property
    def value(self) -> Any:
        """The traced int32 that it is as the program runs."""
        return self.ledger.value(self.term)

    __add__ = __radd__ = _arithmetic(operator.add, _sum)
    __mul__ = __rmul__ = _arithmetic(operator.mul, _product)
    __sub__ = _arithmetic(operator.sub, lambda a, b: _sum(a, b, -1))
    __rsub__ = _arithmetic(operator.sub, lambda a, b: _sum(a, b, -1), swaps=True)
    __floordiv__ = _arithmetic(operator.floordiv, _quotient)
    __rfloordiv__ = _arithmetic(operator.floordiv, _quotient, swaps=True)
    __mod__ = _arithmetic(operator.mod, _remainder)
    __rmod__ = _arithmetic(operator.mod, _remainder, swaps=True)
    __rtruediv__ = _arithmetic(operator.truediv, lambda a, b: NotImplemented, swaps=True)
    __ge__ = _arithmetic(operator.ge, lambda a, b: _is_natural(a - b))
    __gt__ = _arithmetic(operator.gt, lambda a, b: _is_natural(a - b - 1))
    __le__ = _arithmetic(operator.le, lambda a, b: _is_natural(b - a))
    __lt__ = _arithmetic(operator.lt, lambda a, b: _is_natural(b - a - 1))
    __eq__ = _arithmetic(operator.eq, _is_equal)
    __ne__ = _arithmetic(operator.ne, lambda a, b: not _is_equal(a, b))
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> Dim:
        return self * -1

    def __abs__(self) -> Dim:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return not _is_equal(self, 0)

    def __index__(self) -> int:
        raise NeedsExact(self.entry.sources)

    def __repr__(self) -> str:
        return f"<up to {bound(self)}>"


class Real:
    """A float that is worked out from sizes, such as an image's height times a scale."""

    __array_ufunc__ = None

    def __init__(self, ledger: Ledger, term: int) -> None:
        self.ledger, self.term = ledger, term

    @property
    def entry(self) -> Entry:
        return self.ledger.entries[self.term]

    @property
    def value(self) -> Any:
        """The traced float32 that it is as the program runs."""
        bits = self.ledger.value(self.ledger.apply("bits", self.term))
        return lax.bitcast_convert_type(bits, new_dtype=np.float32)


def real(operation: str, *operands: Any) -> Real:
    """Applies one of the contract's operations to operands of which at least one varies."""
    ledger = _ledger(*operands)
    return Real(ledger, ledger.apply(operation, *(term_of(each, ledger) for each in operands)))


def rounded(how: str, number: Real) -> Dim:
    """`how` is "floor", "ceil" or "trunc"."""
    return _applied(how, number)


def term_of(number: Any, ledger: Ledger) -> int:
    return number.term if isinstance(number, Size | Real) else ledger.number(number)


def varies(*numbers: Any) -> bool:
    return any(isinstance(each, Size | Real) for each in numbers)


def sources(numbers: Iterable[Any]) -> set[int]:
    return {at for each in numbers if isinstance(each, Size | Real) for at in each.entry.sources}


def is_same(a: Dim, b: Dim) -> bool:
    """Returns whether two sizes are the same expression. Unlike `==`, this assumes nothing."""
    return a == b if type(a) is type(b) is int else _polynomial(a) == _polynomial(b)


def is_counted(size: Dim) -> bool:
    return isinstance(size, Size) and DATA in size.entry.sources


def hint(size: Dim) -> int:
    """Returns a size's value in the call that is being traced."""
    if is_counted(size):
        raise NeedsExact([DATA])
    return int(size.entry.samples[0] if isinstance(size, Size) else size)


def bound(size: Dim) -> int:
    """Returns room for a size. A guard covers the case in which the samples have misled us."""
    if not isinstance(size, Size):
        return int(size)
    room = int(size.entry.high if is_counted(size) else max(size.entry.samples))
    require(size <= room)
    return room


def value(size: Dim) -> Any:
    return jnp.asarray(size.value if isinstance(size, Size) else np.int32(size))


def require(holds: bool) -> None:
    if not holds:
        raise ValueError("a size is out of range")


def minimum(a: Dim, b: Dim) -> Dim:
    """Unlike Python's `min`, this assumes nothing."""
    certain = _is_surely_natural(b - a)
    return _applied("min", a, b) if certain is None else a if certain else b


def maximum(a: Dim, b: Dim) -> Dim:
    certain = _is_surely_natural(a - b)
    return _applied("max", a, b) if certain is None else a if certain else b


def clamped(size: Dim, low: Dim, high: Dim | None = None) -> Dim:
    """Clamps a size that is seldom out of range. If it is not now, the expression stays simple."""
    if is_counted(size - low) or hint(size - low) < 0 or size < low:
        size = maximum(size, low)
    if high is not None and (is_counted(high - size) or hint(high - size) < 0 or size > high):
        size = minimum(size, high)
    return size
