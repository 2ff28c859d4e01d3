"""ONNX Runtime's operators on weights that are quantised in blocks, and packed into bytes."""

import ml_dtypes
import numpy as np

from pjrtctx._graph.interface import jnp, lax, ranges
from pjrtctx._graph.operators.indexing import take
from pjrtctx._graph.operators.quantization import dequantize
from pjrtctx._graph.operators.table import MICROSOFT, Context, operator, refuse
from pjrtctx._graph.values import Packable, Value
from pjrtctx._graph.varying import sizes
from pjrtctx._kernels.parameters import BLOCK_STEP

LARGE_MATRIX = 2**22  # elements


def unpacked(packed: Value, bits: int) -> Value:
    """Splits each byte of the last axis, lowest bits first."""
    if bits not in (2, 4, 8):
        raise ValueError(f"weights of {bits} bits are not supported")
    parts = [(jnp.asarray(packed) >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return packed if bits == 8 else jnp.stack(parts, -1).reshape(*packed.shape[:-1], -1)


@operator("MatMulNBits", MICROSOFT)
def matmul_n_bits(
    a: Value,
    b: Packable,
    scales: Packable,
    zeros: Packable = None,
    groups: Packable = None,
    bias: Value = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
    context: Context,
) -> Value:
    refuse(weight_prepacked=weight_prepacked)
    blocks = -(-K // block_size)
    whole = jnp.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, -K % block_size)]) if K % block_size else a

    def by_block(zeros: Value) -> Value:
        zeros = zeros.reshape(N, -1)
        return (unpacked(zeros, bits) if zeros.dtype == np.uint8 else zeros)[:, :blocks]

    def matrix(b: Value, scales: Value, zeros: Value, groups: Value) -> Value:
        q = unpacked(b.reshape(N, blocks, -1), bits)
        q, scales = q.astype(np.uint8 if bits == 8 else ml_dtypes.uint4), scales[..., None]
        zeros = np.float32(2 ** (bits - 1)) if zeros is None else zeros[..., None]
        if groups is not None:  # each row of the weight says which block it belongs to
            q, rows = q.reshape(N, -1, 1), jnp.pad(groups[:K], [(0, -K % block_size)])
            scales, zeros = (jnp.broadcast_to(x, scales.shape)[:, rows] for x in (scales, zeros))
        centred = jnp.asarray(q).astype(np.float32) - zeros.astype(np.float32)
        return (centred * scales.astype(np.float32)).reshape(N, -1)

    if a.shape[-1] != K or b.size * 8 != N * blocks * block_size * bits:
        raise ValueError("its inputs do not have the sizes that K and N say")
    scales, zeros = (
        scales.reshape(N, blocks),
        None if zeros is None else context.once(by_block, zeros),
    )
    is_plain = groups is None and bits in (4, 8) and not block_size % BLOCK_STEP
    if is_plain and context.has_kernels and a.dtype == np.float32 and ranges.padded(a).size and N:
        # Level 4 allows 8-bit rows. ONNX Runtime rounds them unless its zero points are floats.
        rounds = accuracy_level == 4 and (zeros is None or zeros.dtype == np.uint8)
        y = lax.block_matmul(whole, b.reshape(N, -1), scales, zeros, rounds)
    else:
        w, whole = context.once(matrix, b, scales, zeros, groups), jnp.asarray(whole, np.float32)
        is_one_row = all(sizes.is_same(size, 1) for size in a.shape[:-1])
        if is_one_row and N * K >= LARGE_MATRIX and not context.on_cpu:
            # XLA unpacks within a sum, but for a large product it writes the matrix out first.
            y = (whole[..., None, :] * w).sum(-1)
        else:
            y = jnp.matmul(whole, w.T)
    y = jnp.asarray(y, a.dtype)
    return y if bias is None else y + bias


# The values of bitsandbytes' two 4-bit types. NF4's are from QLoRA (Dettmers and others, 2023).
_FP4 = np.outer([1, -1], [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]).ravel()
_NF4 = [
    *(-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
]


@operator("MatMulBnb4", MICROSOFT)
def matmul_bnb4(
    a: Value,
    b: Packable,
    scales: Packable,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
    context: Context,
) -> Value:
    def matrix(b: Value, scales: Value) -> Value:
        codes = jnp.stack([b >> 4, b & 15], -1).ravel()[: N * K]
        values = take(np.array([_FP4, _NF4][quant_type], np.float32), codes, 0)
        return (values * jnp.repeat(scales, block_size)[: N * K]).reshape(N, K)

    w = context.once(matrix, b, scales)
    return jnp.matmul(a, w.T if transB else w)


@operator("GatherBlockQuantized", MICROSOFT)
def gather_quantized(
    data: Packable,
    indices: Value,
    scales: Packable,
    zeros: Value = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
    context: Context,
) -> Value:
    gather_axis, quantize_axis = gather_axis % data.ndim, quantize_axis % data.ndim
    size, rows = data.shape[gather_axis], indices.ravel()
    is_inside = (rows >= -size) & (rows < size)  # ONNX Runtime gives zeros for any other index
    rows = jnp.where(rows < 0, rows + size, rows)
    q = take(data, rows, gather_axis)
    if gather_axis == quantize_axis:
        refuse(packed_bytes_along_the_gather_axis=int(data.dtype == np.uint8 and bits < 8))
        rows, block_size = rows // (block_size or size), 1
    scales = take(scales, rows, gather_axis)
    zeros = None if zeros is None else take(zeros, rows, gather_axis)
    if data.dtype == np.uint8:
        q = unpacked(q, bits)
        zeros = (
            np.uint8(2 ** (bits - 1))
            if zeros is None
            else unpacked(zeros, bits)[..., : scales.shape[-1]]
        )
        zeros = jnp.broadcast_to(zeros, scales.shape)
    y = dequantize(
        q, scales, zeros, axis=quantize_axis, block_size=block_size or q.shape[quantize_axis]
    )
    y = jnp.where(is_inside[(slice(None), *[None] * (y.ndim - 1 - gather_axis))], y, 0)
    return y.reshape(*y.shape[:gather_axis], *indices.shape, *y.shape[gather_axis + 1 :])
