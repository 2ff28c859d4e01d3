"""Serves 1,000 requests of realistic lengths with MiniLM and buckets, beside ONNX Runtime."""

import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import zoo
from timing import keep_to_programs, onnx_runtime, race, report

import pjrtctx

BUCKETS = {"batch_size": [1], "sequence_length": [8, 16, 24, 32, 48, 64, 96, 128]}
TINY = "func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> { return %x : tensor<8xf32> }"


def timed(function: Callable, *args: object) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def serve(run: Callable, requests: list[dict], threads: int) -> list[float]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(partial(timed, run), requests))


def requests(platform: pjrtctx.Platform) -> None:
    lengths = np.random.default_rng(0).lognormal(np.log(22), 0.7, 1000).clip(4, 128).astype(int)
    feeds = [zoo.tokens(1, length, seed) for seed, length in enumerate(lengths)]
    model = platform.load(zoo.minilm(), buckets=BUCKETS).specialize()
    session = onnx_runtime().InferenceSession(zoo.minilm())
    runs = {"pjrtctx": lambda feed: model.run(**feed), "ONNX Runtime": partial(session.run, None)}
    slowest = max(serve(runs["pjrtctx"], feeds, 1))
    full = statistics.median(serve(runs["pjrtctx"], [zoo.tokens(1, 128)] * 20, 1))
    report("the slowest request", {"pjrtctx": slowest, "a full-size request": full})
    for threads in (1, 4):
        totals = dict.fromkeys(runs, 0.0)
        for start in range(0, len(feeds), 100):  # in turns, so that noise costs both alike
            for name, run in runs.items():
                time.sleep(0.1)
                totals[name] += timed(serve, run, feeds[start : start + 100], threads)
        report(f"1,000 requests from {threads} threads", totals)


def beside_a_batch(platform: pjrtctx.Platform) -> None:
    tiny, x = platform.compile(TINY), np.ones(8, np.float32)
    batch = partial(platform.load(zoo.minilm()).run, **zoo.tokens(48, 128))
    alone, latencies = race({"batch": batch}, calls=1, rounds=1)["batch"], []
    (busy := threading.Thread(target=batch)).start()
    while busy.is_alive():
        time.sleep(0.01)
        latencies.append(timed(tiny.run, x))
    report("a tiny call beside a batch", {"median": statistics.median(latencies), "batch": alone})


if __name__ == "__main__":
    keep_to_programs()
    with pjrtctx.Context() as context:
        requests(context.auto_platform())
        beside_a_batch(context.auto_platform())
