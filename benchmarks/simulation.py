"""Predicts the gain from 8 and 16 cores. This is a simulation, and needs only one core.

The kernels split their work for that many threads, and one thread runs and times each task. The
tasks of a kernel are then dealt out to whichever imagined core is free first. All other time stays
serial, even that of XLA's own parallel loops. Nothing slows the cores that share a cache or memory.
"""

import heapq
import sys
import time
from collections import Counter

import numpy as np
import zoo
from models import FILES
from timing import keep_to_programs

import pjrtctx
from pjrtctx._compiler.spec import first_site
from pjrtctx._kernels import _native

FIRST_TASK = 1024  # as in kernel.h
HANDOVER = 1000  # nanoseconds to start and to join the threads of one kernel
MODELS = {"minilm-128": (zoo.minilm, zoo.tokens(1, 128))}
MODELS |= {name: FILES[name] for name in ("ocr-detection", "piper")}


def predicted(run, threads):
    """Returns the nanoseconds on that many cores, by each kernel's site, and None for the rest."""
    _native.simulate_threads(threads)
    _native.set_profiling(True)
    start = time.monotonic_ns()
    run()
    times = Counter({None: time.monotonic_ns() - start})
    timings = np.frombuffer(_native.set_profiling(False), np.int64).reshape(-1, 3)
    _native.simulate_threads(0)
    jobs = []
    for site, start, end in timings.tolist():
        if site < -FIRST_TASK:
            jobs.append(([0] * (-site - FIRST_TASK), []))
        if site < 0:
            cores, tasks = jobs[-1]
            heapq.heapreplace(cores, cores[0] + end - start)
            tasks.append(end - start)
        else:  # a kernel, which ends after its tasks
            times[site] += end - start + sum(max(c) + HANDOVER - sum(tasks) for c, tasks in jobs)
            times[None] -= end - start
            jobs.clear()
    return times


def main(names):
    keep_to_programs()
    platform = pjrtctx.Context().platform("cpu", pjrtctx.CreateOptions(threads=1))
    for name in names:
        get, inputs = MODELS[name]
        model = platform.load(get())
        rounds = [
            [predicted(lambda m=model, x=inputs: m.run(**x), n) for n in (1, 8, 16)]
            for _ in range(9)
        ]
        one, eight, most = (min(each, key=Counter.total) for each in zip(*rounds, strict=True))
        print(
            f"{name}, simulated: {one.total() / eight.total():.1f} times on 8 cores and "
            f"{one.total() / most.total():.1f} on 16, where {most[None] / most.total():.0%} of "
            f"{most.total() / 1e6:.2f} ms lies outside the kernels"
        )
        programs = [each.info.kernel_calls for each in model._runner.programs()]
        calls = {site: call for own in programs for site, call in enumerate(own, first_site(own))}
        losses = Counter()
        for site in most.keys() & calls.keys():
            losses[calls[site].kernel, calls[site].shapes] += most[site] - one[site] / 16
        for (kernel, shapes), lost in losses.most_common(5):
            print(f"  {lost / 1e6:.2f} ms more than a sixteenth: {kernel} of {shapes}")


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
