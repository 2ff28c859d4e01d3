"""Packs the right side of the matmul kernel in NumPy, and unpacks it if the weight is needed again.

The bytes are those that a compiled program asks for, so the store keeps one copy for both.
"""

from collections.abc import Hashable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from pjrtctx._graph.interpreted.stored import Change, Stored
from pjrtctx._kernels import copies, layouts, parameters
from pjrtctx._kernels.native import PANEL_WIDTH
from pjrtctx._types.dtypes import Array

_FLOATS = {"e": "FLOAT16", "f": "FLOAT32"}


class Form(NamedTuple):
    """The kernel's parameters that describe a right side."""

    layout: str
    weight_type: str
    b_item_bytes: int = 0
    group_size: int = 0
    zero_stride: int = 0
    scale_type: str = "FLOAT32"
    rounds: bool = False


Right = tuple[Form, tuple[Array, ...]]  # and its operands


def pad_to_multiple(x: Array, axis: int, multiple: int) -> Array:
    if not (extra := -x.shape[axis] % multiple):
        return x
    y = np.zeros([size + extra * (at == axis) for at, size in enumerate(x.shape)], x.dtype)
    copies.assign(y[tuple(map(slice, x.shape))], x)
    return y


_MOVES: Any = SimpleNamespace(
    shape=np.shape, reshape=np.reshape, transpose=np.transpose, pad_to_multiple=pad_to_multiple
)


def dense(x: Array) -> Array:
    """Returns `x` in row-major order."""
    return x if x.flags.c_contiguous else copies.copied(x)


def panels(matrices: Array) -> Array:
    return dense(layouts.panels(_MOVES, matrices))


def _from_panels(packed: Array, n: int) -> Array:
    items, _, k, _ = packed.shape
    return packed.transpose(0, 2, 1, 3).reshape(items, k, -1)[..., :n]


def _once(b: Any, key: Hashable, pack: Change, unpack: Change | None = None) -> Array:
    return b.packed(key, pack, unpack) if isinstance(b, Stored) else dense(pack(np.asarray(b)))


def type_of(b: Array) -> str:
    return _FLOATS.get(b.dtype.char, "BFLOAT16")


def floats(b: Any, items: int, m: int) -> Right:
    """`b` has the axes [..., n], or [items, ..., n] if there are several. `m` rows multiply it."""
    n = b.shape[-1]
    k = b.size // (items * n)
    if isinstance(b, Stored) and b.is_worth_packing and layouts.pads_little(items * k, n):
        packed = b.packed(
            ("panels", items),
            lambda x: layouts.panels(_MOVES, x.reshape(items, k, n)),
            partial(_from_panels, n=n),
        )
        return Form("PANELS", type_of(packed), packed.nbytes // items), (packed,)
    is_stored = isinstance(b, Stored)
    matrices = (b.kept() if is_stored else np.asarray(b)).reshape(items, k, n)
    # The kernel is slow to transpose, but less so than a copy that it reads only once.
    if (is_stored or m <= 24) and _is_dense(matrices.mT) and not _is_dense(matrices):
        return Form("BY_COLUMN", type_of(matrices), matrices.strides[0]), (matrices,)
    matrices = matrices if _is_dense(matrices) else dense(matrices)
    return Form("BY_ROW", type_of(matrices), matrices.strides[0]), (matrices,)


def _is_dense(matrices: Array) -> bool:
    return bool(matrices[0].flags.c_contiguous and matrices.strides[0] >= 0)


def integers(b: Any, zero: Array | None, run: int, count: int) -> Right:
    """Packs bytes in pairs or in quads, for exact products. `b` has the axes [..., n]."""
    n, is_unsigned = b.shape[-1], b.dtype == np.uint8
    k, flip = b.size // n, np.uint8(128 * is_unsigned)

    def pack(x: Array) -> Array:
        view = layouts.words(_MOVES, (x.view(np.uint8) ^ flip).reshape(1, k, n), run, count)
        return dense(view).view(np.int8)

    def unpack(words: Array) -> Any:
        runs = words[0].transpose(1, 3, 0, 2).reshape(k // run, -1, words.shape[1] * PANEL_WIDTH)
        return (runs[:, :run, :n].view(np.uint8) ^ flip).view(dtype)

    def columns(x: Array) -> Array:
        zeros = np.full((1, 1, n), -int(flip), np.int32) + (0 if zero is None else zero.ravel())
        if count == 2:
            return np.stack([panels(zeros.astype(np.int16))[..., None].repeat(2, -1)] * 2)
        sums = x.reshape(k, n).sum(0, np.int32) - k * (zeros + int(flip))
        return np.stack([panels(sums), panels(zeros)])

    dtype, key = b.dtype, (count, None if zero is None else zero.tobytes())
    constants, words = _once(b, key, columns), _once(b, (run, count), pack, unpack)
    is_centred = count == 4 and zero is None and not is_unsigned
    kind, stride = "QUADS" if count == 4 else "PAIRS", 0 if is_centred else PANEL_WIDTH
    return Form("PANELS", kind, words.nbytes, words.shape[2], stride), (words, *constants)


def blocks(b: Any, scales: Any, zeros: Any, k: int, rounds: bool) -> Right:
    """`b` has the axes [n, bytes], and `scales` has [n, blocks], as has `zeros`."""
    n, length = b.shape

    def unpack(packed: Array) -> Array:
        return packed.swapaxes(1, 2).reshape(-1, *packed.shape[1:2], *packed.shape[3:])[:n]

    words = _once(b, "words", lambda x: _columns(x.reshape(n, -1, 4)), unpack)
    factors = _once(scales, "columns", _columns, unpack)
    if zeros is None:
        offsets = _MIDDLES[k // length]
    else:
        offsets = _once(zeros, "zeros", lambda x: _columns(x.astype(np.float32)))
    form = _form_of_blocks(k, length, scales.shape[1], zeros is not None, rounds, type_of(factors))
    return form, (words, factors, offsets)


@cache
def _form_of_blocks(
    k: int, length: int, count: int, has_zeros: bool, rounds: bool, kind: str
) -> Form:
    fields: Any = parameters.blocks(k, length, count, has_zeros, rounds)
    return Form(**fields, scale_type=kind)


_columns = partial(layouts.columns, _MOVES)
_MIDDLES = {1: np.full(PANEL_WIDTH, 128, np.float32), 2: np.full(PANEL_WIDTH, 8, np.float32)}
