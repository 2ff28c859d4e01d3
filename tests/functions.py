"""JAX functions and arguments for them, by name."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn, random
from jax.scipy import linalg, ndimage, signal, special, stats
from support import floats

X, Y = floats(4, 6), floats(4, 6, seed=1)
POSITIVE, UNIT = np.abs(X) + 0.25, np.tanh(X) * 0.45 + 0.5
SPD = X @ X.T + np.eye(4, dtype=np.float32)
INTEGERS = (X * 20).astype(np.int32)
KEY = np.uint32([1, 2])

FUNCTIONS = {}


def add(module, names, *args):
    FUNCTIONS.update({f"{module.__name__}.{n}": (getattr(module, n), args) for n in names.split()})


def sampled(name, *args, **keywords):
    function = getattr(random, name)
    FUNCTIONS[f"random.{name}"] = (lambda key: function(key, *args, **keywords), [KEY])


add(jnp, "sin cos tan tanh sinh cosh arcsinh arctan exp exp2 expm1 cbrt sinc sign round", X)
add(jnp, "floor square sum mean var max argmax cumsum cumprod sort argsort median diff", X)
add(jnp, "flip tril trace i0 nan_to_num signbit frexp corrcoef", X)
add(jnp, "log log2 log10 log1p sqrt reciprocal", POSITIVE)
add(jnp, "arcsin arccos arctanh", UNIT)
add(jnp, "arctan2 hypot logaddexp logaddexp2 remainder nextafter copysign kron inner", X, Y)
add(jnp, "bitwise_count invert", INTEGERS)
add(jnp, "gcd floor_divide bitwise_xor", INTEGERS, INTEGERS[::-1] | 1)
add(jnp, "convolve correlate searchsorted", np.sort(X[0]), Y[0])
add(jnp.fft, "fft rfft ifft2", X)
add(jnp.linalg, "inv det slogdet cholesky eigvalsh svdvals pinv norm matrix_rank eigvals", SPD)
add(jnp.linalg, "qr eigh", SPD)
add(jnp.linalg, "solve lstsq", SPD, Y)
add(nn, "relu gelu silu softmax log_softmax sigmoid softplus elu selu mish glu standardize", X)
add(special, "erf erfc logsumexp i0e i1e ndtr log_ndtr expit", X)
add(special, "gammaln digamma gamma entr exp1", POSITIVE)
add(special, "erfinv ndtri logit", UNIT)
add(special, "gammainc betaln xlogy", POSITIVE, POSITIVE[::-1])
add(special, "zeta", POSITIVE + 1.5, POSITIVE)
add(special, "betainc", POSITIVE, POSITIVE[::-1], UNIT)
add(linalg, "expm lu sqrtm hessenberg", SPD / 8)
add(linalg, "solve_triangular", SPD, Y)
add(signal, "convolve2d fftconvolve", X, Y)
add(stats.norm, "logpdf cdf", X)
add(lax, "rsqrt cummax cumlogsumexp", POSITIVE)
add(lax, "clz population_count", INTEGERS)
for name in ("normal", "uniform", "bits", "exponential", "gumbel", "laplace", "cauchy"):
    sampled(name, (3, 5))
sampled("bernoulli", 0.5, (9,))
sampled("randint", (9,), 0, 99)
sampled("permutation", 9)
sampled("categorical", X)
sampled("gamma", POSITIVE)
sampled("poisson", POSITIVE)
sampled("truncated_normal", -1, 1, (9,))
for function in (jnp.tanh, jnp.sort, nn.softmax, special.erf, special.gammaln, nn.gelu):
    FUNCTIONS[f"grad.{function.__name__}"] = (
        jax.grad(lambda x, f=function: (f(x) * Y).sum()),
        [UNIT],
    )
for function in (jnp.linalg.inv, jnp.linalg.cholesky, jnp.linalg.eigvalsh, jnp.linalg.det):
    FUNCTIONS[f"grad.{function.__name__}"] = jax.grad(lambda m, f=function: f(m).sum()), [SPD]


def pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (2, 2), (2, 2), "VALID")


def convolve(x):
    return lax.conv(x.reshape(1, 2, 3, 4), Y.reshape(3, 2, 2, 2), (1, 1), "SAME")


def diagonals(x):
    return lax.linalg.tridiagonal_solve(x[0].at[0].set(0), x[1] + 9, x[2].at[-1].set(0), x.T)


FUNCTIONS |= {
    "exact gelu": (partial(nn.gelu, approximate=False), [X]),
    "exp2 and log2": (lambda x: jnp.log2(jnp.exp2(x) + 3), [X]),
    "complex exp2 and log2": (lambda x: jnp.log2(jnp.exp2(x) + 3), [X + 1j * Y]),
    "bfloat16": (lambda x: jnp.exp2(x) * 2, [X.astype("bfloat16")]),
    "attention": (lambda x: nn.dot_product_attention(x, x, x), [X.reshape(1, 4, 2, 3)]),
    "top_k": (lambda x: lax.top_k(x, 2), [X]),
    "approx_max_k": (lambda x: lax.approx_max_k(x, 2), [X]),
    "scan": (lambda x: lax.scan(lambda c, row: (c + row, c), x[0], x), [X]),
    "associative_scan": (partial(lax.associative_scan, jnp.add), [X]),
    "cond": (lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x), [X]),
    "gather and scatter": (lambda x, i: x.at[i % 4].add(x[i[::-1] % 4]), [X, INTEGERS[0]]),
    "pool": (pool, [X]),
    "grad.pool": (jax.grad(lambda x: pool(x).sum()), [X]),
    "convolution": (convolve, [X]),
    "grad.convolution": (jax.grad(lambda x: (convolve(x) ** 2).sum()), [X]),
    "hessian": (jax.hessian(special.logsumexp), [X[0]]),
    "checkpoint": (jax.grad(jax.checkpoint(lambda x: jnp.sin(x * x).sum())), [X]),
    "batched solve": (jax.vmap(jnp.linalg.solve), [np.stack([SPD] * 4), X[:, :4]]),
    "tridiagonal_solve": (diagonals, [X]),
    "map_coordinates": (lambda x: ndimage.map_coordinates(x, [UNIT[0], UNIT[1]], 1), [X]),
    "resize": (lambda x: jax.image.resize(x, (7, 9), "cubic"), [X]),
    "rbg": (lambda key: random.bits(random.key(key[0], impl="rbg"), (5,)), [KEY]),
    "ragged_dot": (lambda x: lax.ragged_dot(x, Y.reshape(2, 6, 2), jnp.array([1, 3])), [X]),
    "empty": (lambda x: lax.empty(x.shape, x.dtype).at[:].set(x), [X]),
}
