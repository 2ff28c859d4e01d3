"""Timing a model, and a trace of where the time went."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from pjrtctx._files.paths import as_path, writing
from pjrtctx._model.model import Model
from pjrtctx._model.plans.run import STEP_SECONDS
from pjrtctx._model.platform import Platform
from pjrtctx._process import jax_internals
from pjrtctx._process.phases import Span, phase, recording
from pjrtctx._process.progress import progress
from pjrtctx._tools import peer
from pjrtctx._tools.profile import by_kernel
from pjrtctx._tools.values import call_with, sample_inputs
from pjrtctx._types.errors import ArgumentError

SECONDS = 2  # for the timed calls, unless their number is given
SETTLING_CALLS = 5  # in which a model finds which of its executors is quicker
LEAST_CALLS, MOST_CALLS, TRACED_CALLS = 5, 100_000, 10


def benchmark(
    platform: Platform,
    load: Callable[[], Model],
    inputs: Callable[[Model], Mapping[str, Any]] = sample_inputs,
    *,
    calls: int | None = None,
    trace: str | os.PathLike[str] | None = None,
    against_onnxruntime: bool = False,
) -> dict[str, Any]:
    """Times the loading of a model, its first call, and then calls of the settled model.

    All calls are from NumPy to NumPy. A model has settled once it has a program for the call.

    Args:
        platform: The platform that `load` uses.
        load: A function that loads the model.
        inputs: A function that returns a value for each of the model's inputs, by name.
        calls: The number of calls to time. The default is two seconds' worth.
        trace: A file to write a trace to, which Perfetto opens.
        against_onnxruntime: Whether to run the same ONNX file and inputs in ONNX Runtime too. The
            report's `onnxruntime` then has the `largest_difference`, and our `time_ratio` to it.

    Returns:
        A report that can be written as JSON. On a CPU, its `kernels` say where a call's time goes.

    Raises:
        Error: Whatever loading or running the model raises.
    """
    if calls is not None and calls < 1:
        raise ArgumentError(f"calls must be at least 1, not {calls}")
    with recording() as spans:
        with phase("load"):
            model = load()
        if against_onnxruntime:
            peer.require(model)
        args, kwargs = call_with(model, feed := inputs(model))
        with phase("first call"):
            model.run(*args, **kwargs)
        with phase("settle"):
            for _ in range(SETTLING_CALLS if model._runner.catch_up() else 0):
                model.run(*args, **kwargs)
                model._runner.catch_up()
        seconds = np.array(list(_time_calls(lambda: model.run(*args, **kwargs), calls)))
        with platform._backend.driver.profiling() if trace else nullcontext([]) as profiles:
            began = time.time_ns()
            for _ in range(TRACED_CALLS if trace else 0):
                with phase("call"):
                    model.run(*args, **kwargs)
    repeats = min(len(seconds), TRACED_CALLS)
    calls_made = [each.info.kernel_calls for each in model._runner.programs()]
    kernels = by_kernel(lambda: model.run(*args, **kwargs), calls_made, repeats)
    steps = _by_step(
        lambda: model._runner.call(model._flattened(tuple(args), kwargs), False), repeats
    )
    if trace:
        _write_trace(trace, [*spans, *(s for each in profiles for s in _plugin_spans(each, began))])

    def total(*names: str) -> float:
        return sum(span.duration for span in spans if span.name in names) / 1e6

    began = next(span.start for span in spans if span.name == "first call")
    settled = next(span.start for span in spans if span.name == "settle")
    loading = [s for s in spans if s.name in ("compile", "load weights") and began <= s.start]
    prepared = sum(span.duration for span in loading if span.start < settled) / 1e6
    later = sum(s.duration for s in loading if s.start >= settled and s.name == "compile") / 1e6

    percentiles = {f"p{n}": float(np.percentile(seconds, n)) * 1e3 for n in (50, 90, 99)}
    report = {
        "platform": platform.target,
        "device": model.device.kind,
        "load_ms": total("load") + prepared + later - total("compile"),
        "compile_ms": total("compile"),
        "from_cache": not total("passes"),
        "first_call_ms": total("first call") - prepared,
        "calls": len(seconds),
        "latency_ms": {"min": seconds.min() * 1e3, **percentiles, "max": seconds.max() * 1e3},
        "calls_per_second": len(seconds) / float(seconds.sum()),
        "peak_host_bytes": _peak_host_bytes(),
        "peak_device_bytes": model.device.memory_stats().get("peak_bytes_in_use"),
        "kernels": kernels,
        "steps": steps,
    }
    if against_onnxruntime:  # last, so that its memory and threads are in no other figure
        report["onnxruntime"] = peer.compare(model, feed, len(seconds))
    return report


def _by_step(call: Callable[[], object], repeats: int) -> list[dict[str, Any]]:
    """Times each step of an ONNX model's plan, and says how it runs."""
    token = STEP_SECONDS.set(seconds := dict[tuple[str, str], float]())
    try:
        for _ in range(repeats):
            call()
    finally:
        STEP_SECONDS.reset(token)
    return [
        {"name": name, "runs": how, "ms": total / repeats * 1e3}
        for (name, how), total in seconds.items()
    ]


def _time_calls(call: Callable[[], object], calls: int | None) -> Iterator[float]:
    deadline = time.perf_counter() + SECONDS
    with progress("Timing", calls) as advance:
        for done in range(calls or MOST_CALLS):
            start = time.perf_counter()
            if not calls and start > deadline and done >= LEAST_CALLS:
                return
            call()
            yield time.perf_counter() - start
            advance(1)


def _peak_host_bytes() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _plugin_spans(xspace: bytes, began: int) -> Iterator[Span]:
    for plane in jax_internals.ProfileData.from_serialized_xspace(xspace.rstrip(b"\0")).planes:
        for line in plane.lines:
            for event in line.events:
                start = int(event.start_ns)
                start += began if start < began / 2 else 0  # some count from the profile's start
                yield Span(event.name, start, int(event.duration_ns), plane.name, line.name)


def _write_trace(path: str | os.PathLike[str], spans: list[Span]) -> None:
    """In the JSON format of Chrome's traces, which Perfetto opens."""
    origin, events = min(span.start for span in spans), []
    processes: dict[str, int] = {}
    threads: dict[tuple[str, str], int] = {}
    for name, start, duration, process, thread in spans:
        ids = {
            "pid": processes.setdefault(process, len(processes) + 1),
            "tid": threads.setdefault((process, thread), len(threads) + 1),
        }
        events.append(
            {"name": name, "ph": "X", "ts": (start - origin) / 1e3, "dur": duration / 1e3, **ids}
        )
    for (process, thread), tid in threads.items():
        for kind, name in (("process_name", process), ("thread_name", thread)):
            events.append(
                {
                    "name": kind,
                    "ph": "M",
                    "pid": processes[process],
                    "tid": tid,
                    "args": {"name": name},
                }
            )
    with writing(as_path(path, "the trace")) as file:
        file.write(json.dumps({"traceEvents": events}).encode())
