"""Fits a sine wave, without JAX. Each run resumes the last one. Usage: run.py FOLDER STEPS"""

import sys
from pathlib import Path

import numpy as np

from pjrtctx import Context, read_arrays, write_arrays

folder, count = Path(sys.argv[1]), int(sys.argv[2])
checkpoint = folder / "checkpoint.safetensors"

with Context() as ctx:
    step = ctx.auto_platform().load(folder / "step.jaxexport")
    state = read_arrays(checkpoint)
    first = int(state["steps"])
    for index in range(first, first + count):
        x = np.random.default_rng(index).uniform(-3, 3, step.inputs[-1].shape).astype(np.float32)
        state, loss = step(state, x, np.sin(x))  # the state stays on the device, updated in place
        if (index + 1) % 100 == 0:
            print(f"step {index + 1}: loss {loss:.5f}")
    write_arrays(checkpoint, state)
