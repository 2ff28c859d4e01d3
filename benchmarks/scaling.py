"""How a call at batch 1 gains from more threads, and the share of it that is serial."""

import os
from functools import partial

from models import FILES
from timing import keep_to_programs, race

import pjrtctx

keep_to_programs()
CORES = len(os.sched_getaffinity(0))
counts = sorted({CORES, *(2**n for n in range(CORES.bit_length()))})
platforms = {n: pjrtctx.Context().platform("cpu", pjrtctx.CreateOptions(threads=n)) for n in counts}
for name in ("minilm-int8-128", "ocr-detection", "ocr-recognition", "magika", "piper"):
    get, inputs = FILES[name]
    times = race({n: partial(each.load(get()).run, **inputs) for n, each in platforms.items()}, 3)
    gains = ", ".join(f"{times[1] / times[n]:.2f} times with {n}" for n in counts[1:])
    serial = (times[CORES] / times[1] * CORES - 1) / max(CORES - 1, 1)  # by Amdahl's law
    print(f"{name}: {gains}; {serial:.0%} is serial")
