"""What the benchmarks share. Peers take turns, so that a noisy moment costs them all alike."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or ONNX Runtime sends usage data

EXAMPLES = Path(__file__).parent.parent / "examples"


def keep_to_programs() -> None:
    """Has ONNX models wait for their programs, so that none compiles during a timing."""
    os.environ.setdefault("PJRTCTX_EXECUTOR", "compiled")


def race(
    work: Mapping[str, Callable[[], object]], calls: int, rounds: int = 15
) -> dict[str, float]:
    """The median over `rounds` of each peer's seconds per call. The first round warms up."""
    times: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(rounds + 1):
        for name, function in work.items():
            start = time.perf_counter()
            for _ in range(calls):
                function()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


@contextmanager
def alone(asks: bool) -> Iterator[None]:
    """With `asks`, tests/accelerator_report.py pauses its other steps meanwhile."""
    if asks:
        input("May the other steps pause?\n")
    yield
    if asks:
        print("They may go on.", flush=True)


def onnx_runtime() -> ModuleType:
    """Imports ONNX Runtime, which must come after the variable above is set."""
    return import_module("onnxruntime")


def python(code: str, *args: object) -> str:
    """Runs `code` in a new interpreter, and returns what it printed."""
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def report(work: str, times: Mapping[str, float]) -> None:
    """The first entry is ours. The others get the ratio of our time to theirs."""
    (name, ours), *peers = times.items()
    ratios = (f"{peer} {_duration(theirs)} (ratio {ours / theirs:.2f})" for peer, theirs in peers)
    print(f"{work}: {name} {_duration(ours)}", *ratios, sep=", ", flush=True)


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"
