"""Exports one Adam step of a small network, and its first state. Usage: export.py FOLDER

It needs `pip install optax`.
"""

import sys
from pathlib import Path

import jax
import numpy as np
import optax

from pjrtctx import export, write_arrays

BATCH, WIDTH = 64, 32
OPTIMIZER = optax.adam(0.02)


def loss(params, x, y):
    hidden = jax.nn.tanh(x @ params["first"] + params["bias"])
    return ((hidden @ params["second"] - y) ** 2).mean()


def step(state, x, y):
    value, gradients = jax.value_and_grad(loss)(state["params"], x, y)
    updates, moments = OPTIMIZER.update(gradients, state["optimizer"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "optimizer": moments, "steps": state["steps"] + 1}, value


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    first, bias, second = np.random.default_rng(0).standard_normal((3, 1, WIDTH), np.float32)
    params = {"first": first, "bias": bias, "second": second.T / WIDTH}
    state = {"params": params, "optimizer": OPTIMIZER.init(params), "steps": np.int32(0)}
    batch = jax.ShapeDtypeStruct((BATCH, 1), np.float32)
    export.save(jax.jit(step, donate_argnums=0), folder / "step.jaxexport", state, batch, batch)
    write_arrays(folder / "checkpoint.safetensors", state)
