"""The ways to run a graph. Each returns a result for every feed, once or several times over."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest.mock import patch

import numpy as np

from pjrtctx import Error
from pjrtctx._graph.interpreted import interpreter


def _load(platform, path, executor):
    with patch.dict(os.environ, PJRTCTX_EXECUTOR=executor):
        return platform.load(path)


def compiled(platform, path, feeds):
    model = _load(platform, path, "compiled")
    return [model.run(**feed) for feed in feeds]


def interpreted(platform, path, feeds):
    model = _load(platform, path, "interpreted")
    return [model.run(**feed) for feed in feeds]


def fused(platform, path, feeds):
    """The fuzzer's arrays are small, so this treats them as the interpreter treats large ones."""
    with (
        patch("pjrtctx._graph.interpreted.deferred.LEAST_SIZE", 2),
        patch("pjrtctx._graph.interpreted.rows.LEAST_REDUCED", 2),
    ):
        return interpreted(platform, path, feeds)


def rearranged(platform, path, feeds):
    """Each node's results lie in memory in a random order, as they may after a Transpose."""
    random = np.random.default_rng(0)

    def moved(x):
        if type(x) is not np.ndarray:
            return x
        order = random.permutation(x.ndim)
        return x.transpose(order).copy().transpose(np.argsort(order))

    def bound(*arguments, real=interpreter.bound, **keywords):
        call = real(*arguments, **keywords)
        return lambda *inputs: tuple(map(moved, call(*inputs)))

    with patch.object(interpreter, "bound", bound):
        return fused(platform, path, feeds)


def mixed(platform, path, feeds):
    """Threads call a model while its programs arrive, and some of their calls fail."""
    model = _load(platform, path, "")

    def run(feed):
        with suppress(Error):
            model.run(**{name: _longer(x) for name, x in list(feed.items())[:1]} | _rest(feed))
        return model.run(**feed)

    results = [model.run(**feed) for feed in feeds]
    with ThreadPoolExecutor(3) as pool:
        arriving = pool.submit(model._runner.catch_up)
        results += pool.map(run, feeds * 2)
        arriving.result()
        return [*results, *pool.map(run, feeds * 2)]


def _longer(x):
    return np.concatenate([x, x], -1) if x.ndim else x


def _rest(feed):
    return dict(list(feed.items())[1:])


WAYS = compiled, interpreted, fused, rearranged, mixed
