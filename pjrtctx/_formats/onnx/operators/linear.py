"""Matrix products."""

import jax.numpy as jnp
import numpy as np

from pjrtctx._formats.onnx.operators.table import (
    operator,
)
from pjrtctx._formats.onnx.values import Value


@operator("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return jnp.matmul(a, b)


@operator("Gemm")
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
    y = jnp.matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b)
    y = y if alpha == 1 else y * alpha
    return (y if c is None or beta == 0 else y + (c if beta == 1 else c * beta)).astype(a.dtype)


@operator("Einsum")
def einsum(*inputs: Value, equation: str) -> Value:
    return jnp.einsum(equation.replace(" ", ""), *inputs).astype(inputs[0].dtype)


@operator("Det")
def determinant(x: Value) -> Value:
    return jnp.linalg.det(x.astype(np.promote_types(x.dtype, np.float32))).astype(x.dtype)
