"""Matrix products."""

import numpy as np

from pjrtctx._formats.onnx.operators.table import (
    MICROSOFT,
    operator,
    product,
    require_fit,
)
from pjrtctx._formats.onnx.ranges import jnp
from pjrtctx._formats.onnx.values import Value


@product("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return jnp.matmul(a, b)


@product("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    wide = np.float32 if a.dtype.itemsize < 4 and a.dtype.kind not in "iu" else a.dtype
    left, right = a.mT if transA and a.ndim > 1 else a, b.T if transB else b
    y = _scaled(jnp.matmul(left, right, preferred_element_type=wide), alpha)
    require_fit("bias", c, y.shape)
    return (y if c is None or beta == 0 else y + _scaled(c.astype(wide), beta)).astype(a.dtype)


def _scaled(x: Value, factor: float) -> Value:
    if x.dtype.kind in "iu":  # float32 would lose digits
        return x * int(factor) if factor == int(factor) else x.astype(np.float64) * factor
    return x if factor == 1 else x * factor


@product("Einsum")
def einsum(*inputs: Value, equation: str) -> Value:
    return jnp.einsum(equation.replace(" ", ""), *inputs).astype(inputs[0].dtype)


@operator("Det")
def determinant(x: Value) -> Value:
    return jnp.linalg.det(x.astype(np.promote_types(x.dtype, np.float32))).astype(x.dtype)


@operator("CDist", MICROSOFT)
def distances(a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    gaps = a[:, None] - b
    return {"sqeuclidean": jnp.asarray, "euclidean": jnp.sqrt}[metric]((gaps * gaps).sum(-1))
