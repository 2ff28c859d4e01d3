"""Turns a seed into a graph."""

from contextlib import suppress

import numpy as np

from fuzz_onnx import layers, tensors
from fuzz_onnx.graph import Builder, Unsuitable

OPSETS = 7, 9, 10, 11, 11, 12, 13, 13, 14, 17, 17, 18, 19, 21, 21, 23, 23
RUNS = 3
FIXED, VARYING = (1, 2, 3, 4, 8, 16, 16, 32), (0, 1, 1, 2, 3, 5, 7, 8, 9, 12, 15, 16, 17, 24, 33)
GENERATORS = [*tensors.GENERATORS, *layers.GENERATORS]


def graph(seed):
    """Returns an opset and the results of a graph."""
    random = np.random.default_rng(seed)
    g = Builder(random, int(random.choice(OPSETS)), "f2" if seed % 5 == 0 else "f4", RUNS)
    live, wanted = [g.quarters(_shapes(g))], g.between(2, 7)
    results = []
    for _ in range(200):
        x = live[-1] if g.between(0, 3) else g.choose(*live)
        with suppress(Unsuitable):
            y = g.choose(*GENERATORS)(g, x)
            results = [*(each for each in results if each is not x), y]
            live += [y] * (y.dtype == g.dtype)
            if not (wanted := wanted - 1):
                break
    return g.opset, results


def _shapes(g):
    rank = g.choose(1, 2, 3, 3, 3, 4, 4, 4)
    columns = []
    for axis in range(rank):
        is_features = axis == {4: 1}.get(rank, g.choose(1, 2))
        if is_features or g.between(0, 3) == 0:
            columns.append([g.choose(*FIXED[3 * is_features :])] * RUNS)
        else:
            sizes = VARYING[:6] if axis == 0 and rank > 2 else VARYING
            columns.append([g.choose(*sizes[g.between(0, 3) > 0 :]) for _ in range(RUNS)])
    return list(zip(*columns, strict=True))
