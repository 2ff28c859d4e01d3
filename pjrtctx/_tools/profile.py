"""Where the time of a call on a CPU goes: into each kernel, and into XLA's work between them."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pjrtctx._compiler.spec import KernelCall, first_site
from pjrtctx._kernels import _native


def by_kernel(
    run: Callable[[], object], programs: Sequence[Sequence[KernelCall]], count: int
) -> list[dict[str, Any]]:
    """Returns rows with the mean milliseconds of `count` runs, the largest first.

    XLA's CPU plugin has no profiler, so its share is the time between our kernels. That time goes
    to the operations that make the next kernel's operands.
    """
    totals, visits = Counter[tuple[str, str]](), Counter[tuple[str, str]]()

    calls = dict(sorted(pair for own in programs for pair in enumerate(own, first_site(own))))

    def note(kernel: str, detail: str, nanoseconds: int) -> None:
        totals[kernel, detail] += max(nanoseconds, 0)
        visits[kernel, detail] += 1

    for _ in range(count if calls else 0):
        _native.set_profiling(True)
        try:
            latest = time.monotonic_ns()
            run()
            finished = time.monotonic_ns()
        finally:
            timings = np.frombuffer(_native.set_profiling(False), np.int64).reshape(-1, 3)
        last = -1
        for site, start, end in sorted(timings.tolist(), key=lambda timing: timing[1]):
            if (call := calls.get(site)) is None:  # another thread is running another model
                continue
            last = site
            note("XLA", call.before or "between kernels", start - latest)
            note(call.kernel, call.shapes, end - max(start, latest))
            latest = max(latest, end)
        ends = (call for site, call in calls.items() if site > last and not call.kernel)
        before = next(ends).before if last >= 0 else ""
        note("XLA", before or "returning the results", finished - latest)
    return [
        {
            "kernel": kernel,
            "work": detail,
            "calls": round(visits[kernel, detail] / count),
            "ms": total / count / 1e6,
            "percent": round(100 * total / totals.total(), 1),
        }
        for (kernel, detail), total in totals.most_common()
    ]
