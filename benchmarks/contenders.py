"""One runtime with one model, in a process of its own. models.py starts these.

For each line that it reads, it times some calls. Last it prints its peak memory.
"""

import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count
from pathlib import Path

import numpy as np

CALLS = 5
POSITION = 20  # of the token that GPT-2 decodes

Call = Callable[[], object]


def arguments(workload: str) -> list:
    random = np.random.default_rng(0)
    if workload == "resnet":
        return [random.standard_normal((1, 3, 224, 224), np.float32)]
    if workload == "gpt2":
        cache = [tuple(random.standard_normal((2, 12, 128, 64), np.float32)) for _ in range(12)]
        return [np.int32([100]), np.int32(POSITION), cache]
    shape = 1, int(workload.removeprefix("minilm"))
    return [random.integers(1000, 20000, shape, np.int32), np.ones(shape, np.int32)]


def onnx_inputs(workload: str) -> dict[str, np.ndarray]:
    first, *rest = arguments(workload)
    if workload == "resnet":
        return {"image": first}
    if workload == "gpt2":
        return {"token": first, "position": rest[0][None]} | {
            f"h.{index}.{name}": array[:, :POSITION].copy()
            for index, pair in enumerate(rest[1])
            for name, array in zip(("keys", "values"), pair, strict=True)
        }
    ids, mask = first.astype(np.int64), rest[0].astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}


def read_tensors(weights: Path, place: Callable = np.asarray) -> dict:
    """One at a time, without mapping the file, which would count against the peer's memory."""
    from pjrtctx._weights.checkpoints import open_checkpoint

    tensors = {name: describe() for name, describe in open_checkpoint(weights).items()}
    used = (n for n, t in tensors.items() if t.dtype == np.float32 and ".attn.bias" not in n)
    return {name: place(tensors[name].read()) for name in used}


def stepping(function: Callable, args: list) -> Call:
    """GPT-2's cache is donated, so each call takes the last one's."""

    def call() -> np.ndarray:
        result = function(*args)
        if isinstance(result, tuple):
            result, args[-1] = result
        return np.asarray(result)

    return call


def ours(workload: str, folder: Path, weights: Path, plugins: dict, optimize: bool) -> Call:
    import pjrtctx

    platform = pjrtctx.Context(plugins=plugins, cache=False).platform_by_preferences(plugins)
    shared = weights
    if workload == "gpt2":  # as in its example
        shared = {n: w for n, w in platform.load_weights(weights).items() if ".attn.bias" not in n}
    options = pjrtctx.CompileOptions(optimize=optimize)
    model = platform.load(folder / workload, weights=shared, options=options)
    return stepping(model, platform.put(arguments(workload)))


def with_jax(workload: str, folder: Path, weights: Path) -> Call:
    import jax

    exported = jax.export.deserialize(bytearray((folder / workload).read_bytes()))
    function = jax.jit(exported.call, donate_argnums=[3] * (workload == "gpt2"))
    on_device = read_tensors(weights, lambda array: jax.device_put(array).block_until_ready())
    return stepping(function, [on_device, *jax.device_put(arguments(workload))])


def with_onnx_runtime(workload: str, folder: Path, weights: Path) -> Call:
    import onnxruntime

    session, inputs = (
        onnxruntime.InferenceSession(folder / f"{workload}.onnx"),
        onnx_inputs(workload),
    )
    return lambda: session.run(None, inputs)[0]


def reading_once(workload: str, folder: Path, weights: Path) -> Call:
    pool, arrays = ThreadPoolExecutor(cpu_count()), read_tensors(weights).values()
    pieces = [piece for a in arrays for piece in np.array_split(a.ravel(), 1 + a.size // 2**22)]
    return lambda: list(pool.map(np.max, (piece.view(np.int32) for piece in pieces)))


CONTENDERS = {
    "pjrtctx": lambda *args: ours(*args, plugins={}, optimize=True),
    "JAX": with_jax,
    "ONNX Runtime": with_onnx_runtime,
    "jaxlib driver": lambda *args: ours(*args, plugins={"cpu": "jaxlib"}, optimize=True),
    "passes off": lambda *args: ours(*args, plugins={}, optimize=False),
    "reading the weights": reading_once,
}

if __name__ == "__main__":
    contender, workload, *paths = sys.argv[1:]
    call = CONTENDERS[contender](workload, *map(Path, paths))
    for _ in sys.stdin:
        call()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        print((time.perf_counter() - start) / CALLS, flush=True)
    print(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
