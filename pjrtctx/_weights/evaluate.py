"""Computes a form of a weight in NumPy, and undoes the forms that lose nothing."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from pjrtctx._compiler.spec import Form
from pjrtctx._types.dtypes import Array

LOSSLESS = ("reshape", "transpose", "pad")


def is_lossless(form: Form, operand: Form) -> bool:
    widens = form.dtype == np.float32 and operand.dtype.name in ("bfloat16", "float16")
    return form.operation in LOSSLESS or (form.operation == "convert" and widens)


_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "negate": np.negative,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}


def evaluate(form: Form, operands: Sequence[Array]) -> Array:
    """Returns a view where it can, so that a chain of moves copies the data only once."""
    x, numbers = operands[0], form.attributes
    match form.operation:
        case "reshape":
            return x.reshape(form.shape)
        case "transpose":
            return x.transpose(numbers)
        case "broadcast_in_dim":
            sizes = dict(zip(numbers, x.shape, strict=True))
            shape = [sizes.get(axis, 1) for axis in range(len(form.shape))]
            in_order = x.transpose(sorted(range(x.ndim), key=numbers.__getitem__))
            return np.broadcast_to(in_order.reshape(shape), form.shape)
        case "slice":
            return np.asarray(x[tuple(slice(*numbers[axis :: x.ndim]) for axis in range(x.ndim))])
        case "pad":
            padded = np.full(form.shape, operands[1], form.dtype)
            padded[tuple(map(slice, x.shape))] = x
            return padded
        case "reverse":
            return np.asarray(np.flip(x, numbers))
        case "concatenate":
            return np.concatenate(operands, axis=numbers[0])
    with np.errstate(all="ignore"):
        if form.operation == "convert":
            is_nibble = form.dtype.name.endswith("int4") or x.dtype.name.endswith("int4")
            return (x.astype(np.int8) if is_nibble else x).astype(form.dtype)
        return np.asarray(_ELEMENTWISE[form.operation](*operands))


def undo(array: Array, chain: Sequence[Form]) -> Array:
    """Returns the first form of a lossless chain, given the last."""
    for before, form in reversed(list(pairwise(chain))):
        if form.operation == "transpose":
            array = array.transpose([form.attributes.index(axis) for axis in range(array.ndim)])
        elif form.operation == "pad":
            array = np.asarray(array[tuple(map(slice, before.shape))])
        array = array.reshape(before.shape).astype(before.dtype, copy=False)
    return array
