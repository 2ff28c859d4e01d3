"""Buckets, runs from several threads, and asyncio."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import before_each_compile, export, floats, held_bytes, lower

import pjrtctx
from pjrtctx import ArgumentError

WEIGHTS, BUCKETS = {"w": floats(64, 64) / 8}, {"n": [4, 8, 16]}
ROWS = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 64"), np.float32)


def layer(ws, x):
    return {"rows": jnp.tanh(x @ ws["w"]), "total": x.sum(axis=0), "mean": x.mean(axis=0)}


@pytest.fixture
def load(platform, tmp_path):
    def load(function=layer, **keywords):
        export(tmp_path / "m", function, WEIGHTS, ROWS)
        return platform.load(tmp_path / "m", weights=WEIGHTS, **{"buckets": BUCKETS} | keywords)

    return load


@pytest.fixture
def compiles(monkeypatch):
    """The shapes of each compile's last input. Nothing comes from the cache."""
    shapes = []
    monkeypatch.setattr("pjrtctx._model.plans.improver.Improver.look", lambda self: None)
    before_each_compile(monkeypatch, lambda spec: shapes.append(spec.shapes[-1]))
    monkeypatch.setattr("pjrtctx._runtime.cache.Cache.get", lambda *args: None)
    return shapes


def assert_is_right(result, x):
    for name, expected in layer(WEIGHTS, x).items():
        np.testing.assert_allclose(result[name], expected, atol=2e-3, strict=True)


def test_any_size_gives_the_results_of_an_exact_compile(platform, load, compiles, monkeypatch):
    monkeypatch.setattr("pjrtctx._model.loader.MAX_PROGRAMS", 1)
    model = load().specialize()
    assert sorted(compiles) == [(4, 64), (8, 64), (16, 64)]
    assert held_bytes(model) == WEIGHTS["w"].nbytes
    for n in (17, 18, 1, 4, 5, 8, 13, 16):
        assert_is_right(model.run(x := floats(n, 64)), x)
        assert_is_right(results := model(*model.put(platform.put(x))), x)
        assert isinstance(results["rows"], pjrtctx.Buffer)
    assert compiles[3:] == [(17, 64)]


def test_an_unknown_dimension_is_named(load):
    with pytest.raises(ArgumentError, match=r"no symbolic dimension 'm' .* are: n"):
        load(buckets={"m": [1]})


def test_a_bundle_starts_with_its_buckets_and_no_compile(platform, load, tmp_path, compiles):
    load().specialize().save(tmp_path / "b", weights=True)
    compiles.clear()
    model = platform.load(tmp_path / "b", trust_native=True).specialize()
    assert_is_right(model.run(x := floats(5, 64)), x)
    assert compiles == []


def test_threads_share_a_compile_and_a_ready_bucket_waits_for_no_other(load, compiles, monkeypatch):
    model, entered, release = load(), threading.Event(), threading.Event()
    model.run(floats(3, 64))
    before_each_compile(monkeypatch, lambda spec: entered.set() or release.wait(60))
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(model.run, floats(n, 64)) for n in range(9, 13)]
        entered.wait(60)
        assert_is_right(model.run(x := floats(2, 64)), x)
        assert not any(future.done() for future in futures)
        release.set()
    for n, future in enumerate(futures, 9):
        assert_is_right(future.result(), floats(n, 64))
    assert len(compiles) == 2


def test_a_run_does_not_wait_for_another_threads(platform, load, choice):
    if platform.target != "cpu" or "standin" in str(choice):
        pytest.skip("an accelerator runs one program at a time")
    model, x = load(buckets=None), floats(4, 64)
    model.run(x)
    # The matrix product keeps XLA from running the loop on the caller's thread.
    spin = lambda w: jax.lax.fori_loop(0, 10**8, lambda _, y: jnp.cos(y), (w @ w).sum())  # noqa: E731
    (slow,) = platform.compile(lower(spin, w := floats(99, 99)))(w)
    with ThreadPoolExecutor(1) as pool:
        for value in (x, platform.put(x)):
            assert_is_right(pool.submit(model.run, value).result(), x)
    assert not slow.is_ready()
    slow.wait()


def test_many_threads_get_their_own_results(load):
    model, inputs = load().specialize(), [floats(1 + n % 16, 64, seed=n) for n in range(200)]
    with ThreadPoolExecutor(8) as pool:
        for x, result in zip(inputs, pool.map(model.run, inputs), strict=True):
            np.testing.assert_allclose(result["rows"], np.tanh(x @ WEIGHTS["w"]), atol=2e-3)


def test_run_async_leaves_the_loop_free_and_can_be_cancelled(load, compiles, monkeypatch):
    model, release, x = load(buckets=None), threading.Event(), floats(3, 64)
    before_each_compile(monkeypatch, lambda spec: release.wait(60))

    async def main():
        task = asyncio.create_task(model.run_async(x))
        await asyncio.sleep(0.05)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        release.set()
        with pytest.raises(ArgumentError, match="must be float32"):
            await model.run_async(x[0])
        return await model.run_async(x=x)

    assert_is_right(asyncio.run(main()), x)
    assert len(compiles) == 1
