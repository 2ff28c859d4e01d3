"""Matrix products."""

import numpy as np

from pjrtctx._graph.interface import jnp
from pjrtctx._graph.operators.table import (
    MICROSOFT,
    operator,
    product,
    require_fit,
)
from pjrtctx._graph.values import Packable, Value


@product("MatMul")
def matmul(a: Value, b: Packable) -> Value:
    return jnp.matmul(a, b)


@product("Gemm")
def gemm(
    a: Value,
    b: Packable,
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
    y = y if c is None or beta == 0 else y + _scaled(jnp.asarray(c, wide), beta)
    return jnp.asarray(y, a.dtype)


def _scaled(x: Value, factor: float) -> Value:
    if x.dtype.kind in "iu":  # float32 would lose digits
        return x * int(factor) if factor == int(factor) else x.astype(np.float64) * factor
    return x if factor == 1 else x * factor


@product("Einsum")
def einsum(*inputs: Value, equation: str) -> Value:
    return jnp.asarray(jnp.einsum(equation.replace(" ", ""), *inputs), inputs[0].dtype)


@operator("Det")
def determinant(x: Value) -> Value:
    return jnp.linalg.det(x.astype(np.promote_types(x.dtype, np.float32))).astype(x.dtype)


@operator("CDist", MICROSOFT)
def distances(a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    gaps = a[:, None] - b
    return {"sqeuclidean": jnp.asarray, "euclidean": jnp.sqrt}[metric]((gaps * gaps).sum(-1))
