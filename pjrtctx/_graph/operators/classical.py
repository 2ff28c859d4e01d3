"""The operators of `ai.onnx.ml`, apart from trees and look-ups."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from pjrtctx._graph.interface import jnp, lax
from pjrtctx._graph.operators import lookups
from pjrtctx._graph.operators.indexing import take
from pjrtctx._graph.operators.table import ML, Context, operator
from pjrtctx._graph.values import Value

Floats = Sequence[float]


def as_rows(x: Value, dtype: Any = np.float32) -> Value:
    return jnp.asarray(x[None] if x.ndim == 1 else x, dtype)


def _vector(numbers: Floats) -> Any:
    return np.array(numbers, np.float32)


def transformed(scores: Value, how: str) -> Value:
    if how == "SOFTMAX_ZERO":  # a score of zero stays zero
        shares = jnp.exp(scores - scores.max(-1, keepdims=True))
        shares = jnp.where(abs(scores) > 1e-7, shares, 0)
        return shares / shares.sum(-1, keepdims=True)
    if how == "PROBIT":
        return math.sqrt(2) * lax.erf_inv(2 * scores - 1)
    return {"NONE": jnp.asarray, "SOFTMAX": jnp.softmax, "LOGISTIC": lax.logistic}[how](scores)


@operator("Scaler", ML)
def scaler(x: Value, *, offset: Floats = (0,), scale: Floats = (1,)) -> Value:
    wide = x if x.dtype == np.float64 else x.astype(np.float32)
    return ((wide - _vector(offset)) * _vector(scale)).astype(np.float32)


@operator("Normalizer", ML)
def normalizer(x: Value, *, norm: str = "MAX") -> Value:
    x = x.astype(np.float32)
    total = jnp.sum(x * x if norm == "L2" else abs(x), -1, keepdims=True)
    size = {"MAX": x.max(-1, keepdims=True), "L1": total, "L2": jnp.sqrt(total)}[norm]
    return jnp.where(size == 0, x, x / size)


@operator("Binarizer", ML)
def binarizer(x: Value, *, threshold: float = 0, context: Context) -> Value:
    context.require(x == x, "its input has a NaN")
    return (x > threshold).astype(x.dtype)


@operator("Imputer", ML)
def imputer(
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0,
    replaced_value_int64: int = 0,
) -> Value:
    missing = replaced_value_float if imputed_value_floats else replaced_value_int64
    fill = np.array(imputed_value_floats or imputed_value_int64s, x.dtype)
    return jnp.where(x != x if math.isnan(missing) else x == missing, fill, x)


@operator("OneHotEncoder", ML)
def one_hot_encoder(
    x: Value,
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    zeros: int = 1,
    context: Context,
) -> Value:
    if x.dtype.hasobject:
        find = context.once(lambda: lookups.finder(np.array(cats_strings, object)))
        is_hot = find(x)[..., None] == np.arange(len(cats_strings))
    else:
        column = x[..., None]
        is_hot = column.astype(np.int64) == context.once(lambda: np.array(cats_int64s, np.int64))
        is_hot = is_hot & (column == column) if x.dtype.kind == "f" else is_hot
    if not zeros:
        context.require(is_hot.any(-1), "a category is unknown")
    return lax.convert(is_hot, np.dtype(np.float32))


@operator("ArrayFeatureExtractor", ML)
def feature_extractor(x: Value, indices: Value, *, context: Context) -> Value:
    context.require((indices >= 0) & (indices < x.shape[-1]), "an index is out of range")
    return take(x[None] if x.ndim == 1 else x, indices.ravel(), -1)


@operator("FeatureVectorizer", ML)
def feature_vectorizer(*inputs: Value, inputdimensions: Sequence[int]) -> Value:
    def fitted(x: Value, width: int) -> Value:
        x = x.reshape(x.shape[0], -1)[:, :width]
        return jnp.pad(x, [(0, 0), (0, width - x.shape[1])])

    return jnp.concatenate(list(map(fitted, map(as_rows, inputs), inputdimensions)), 1)


@operator("LinearRegressor", ML)
def linear_regressor(
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (0,),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Value:
    y = jnp.matmul(as_rows(x), _vector(coefficients).reshape(targets, -1).T) + _vector(intercepts)
    return y if targets == 1 and post_transform != "PROBIT" else transformed(y, post_transform)


@operator("LinearClassifier", ML)
def linear_classifier(
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats,
    classlabels_ints: Sequence[int] = (0, 1),
    classlabels_strings: Sequence[str] = (),  # which passes.py has replaced by numbers
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    y = linear_regressor(
        x, coefficients=coefficients, intercepts=intercepts, targets=len(intercepts)
    )
    labels = np.array(classlabels_ints, np.int64)
    if len(intercepts) > 1:
        return jnp.take(labels, y.argmax(1), 0), transformed(y, post_transform)
    chosen = jnp.take(labels, (y[:, 0] > 0).astype(np.int32), 0)
    if post_transform == "LOGISTIC":
        return chosen, lax.logistic(jnp.concatenate([-y, y], 1))
    return chosen, jnp.concatenate([1 - y, y], 1)


def _kernel(x: Value, vectors: Floats, kernel_type: str, kernel_params: Floats) -> Value:
    (gamma, offset, degree), x = kernel_params, as_rows(x)
    vectors = _vector(vectors).reshape(-1, x.shape[1])
    if kernel_type == "RBF":
        gaps = x[:, None] - vectors
        return jnp.exp(-gamma * (gaps * gaps).sum(-1))
    dots = jnp.matmul(x, np.transpose(vectors))
    if kernel_type == "POLY":
        return (gamma * dots + offset) ** (int(degree) if degree == int(degree) else degree)
    return jnp.tanh(gamma * dots + offset) if kernel_type == "SIGMOID" else dots


@operator("SVMRegressor", ML)
def svm_regressor(
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    support_vectors: Floats = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (0, 0, 0),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Value:
    terms = _kernel(x, support_vectors, kernel_type, kernel_params) if n_supports else as_rows(x)
    y = jnp.matmul(terms, _vector(coefficients)[:, None]) + rho[0]
    return jnp.where(y > 0, 1, -1).astype(np.float32) if one_class else y


@operator("SVMClassifier", ML)
def svm_classifier(
    x: Value,
    *,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    coefficients: Floats,
    rho: Floats,
    support_vectors: Floats = (),
    vectors_per_class: Sequence[int] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (0, 0, 0),
    prob_a: Floats = (),
    prob_b: Floats = (),
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    labels, count = np.array(classlabels_ints, np.int64), len(classlabels_ints)
    if not sum(vectors_per_class):
        y = _kernel(x, coefficients, "LINEAR", kernel_params) + rho[0]
        return jnp.take(labels, y.argmax(1), 0), transformed(y, post_transform)
    # There is a machine for each pair of classes, which weighs the vectors of those two.
    firsts, seconds = np.array(list(combinations(range(count), 2))).T
    owners = np.repeat(range(count), vectors_per_class)[:, None]
    rows = _vector(coefficients).reshape(count - 1, -1).T
    weights = rows[:, seconds - 1] * (owners == firsts) + rows[:, firsts] * (owners == seconds)
    y = jnp.matmul(_kernel(x, support_vectors, kernel_type, kernel_params), weights) + _vector(rho)
    winners = jnp.where(y > 0, firsts, seconds)
    chosen = jnp.take(labels, (winners[..., None] == np.arange(count)).sum(1).argmax(1), 0)
    if prob_a:
        odds = jnp.clip(lax.logistic(-(y * _vector(prob_a) + _vector(prob_b))), 1e-7, 1 - 1e-7)
        y = _coupled(odds, firsts, seconds, count)
    elif count == 2:
        y = jnp.concatenate([-y, y], 1)
    return chosen, transformed(y, post_transform)


def _coupled(odds: Value, firsts: Any, seconds: Any, count: int) -> Value:
    """Finds each class's probability from those of the pairs (Wu, Lin and Weng, 2004).

    It stops where libsvm does, which is well short of the exact answer.
    """
    pairs, eye = np.zeros((count, count), np.int32), np.eye(count, dtype=bool)
    pairs[firsts, seconds] = pairs[seconds, firsts] = range(len(firsts))
    wins = jnp.take(odds, pairs, 1)
    wins = jnp.where(eye, 0, jnp.where(np.triu(~eye), wins, 1 - wins))
    q = jnp.where(eye, (wins * wins).sum(1, keepdims=True), -wins * wins.mT)

    def slopes(p: Value) -> tuple[Value, Value]:
        product = (q * p[:, None]).sum(-1)
        return product, (p * product).sum(-1, keepdims=True)

    def is_open(p: Value) -> Value:
        product, total = slopes(p)
        return abs(product - total).max(-1, keepdims=True) >= 0.005 / count

    def sweep(state: tuple[Value, Value]) -> tuple[Value, Value]:
        p = state[1]
        for at in range(count):
            product, total = slopes(p)
            step = (total - product[:, at : at + 1]) / q[:, at, at : at + 1]
            p = (p + step * eye[at].astype(np.float32)) / (1 + step)
        return state[0] + 1, jnp.where(is_open(state[1]), p, state[1])

    start = np.int32(0), jnp.full([odds.shape[0], count], 1 / count, np.float32)
    return lax.while_loop(lambda now: (now[0] < 100) & is_open(now[1]).any(), sweep, start)[1]
