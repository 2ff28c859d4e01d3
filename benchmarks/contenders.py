"""One runtime with one model, in a process of its own. models.py starts these.

It times some calls for each line that it reads, and prints its peak memory at the end.
"""

import os
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

SECONDS = 0.1  # of calls in each turn
THREADS = len(os.sched_getaffinity(0))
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


def ours(workload: str, folder: Path, weights: Path, plugins: dict, optimize: bool = True) -> Call:
    import pjrtctx

    platform = pjrtctx.Context(plugins=plugins, cache=False).platform_by_preferences(plugins)
    options = pjrtctx.CompileOptions(optimize=optimize)
    model = platform.load(folder / "export", weights=weights, options=options)
    if workload == "gpt2":  # whose cache stays on the device
        return stepping(model, platform.put(arguments(workload)))
    return stepping(model.run, arguments(workload))


def ours_symbolic(workload: str, folder: Path, weights: Path) -> Call:
    return ours(workload, folder / "symbolic", weights, {})


def ours_from_onnx(workload: str, folder: Path, weights: Path) -> Call:
    from timing import keep_to_programs

    import pjrtctx

    keep_to_programs()
    model = pjrtctx.Context(cache=False).auto_platform().load(folder / "model.onnx")
    inputs = dict(np.load(folder / "inputs.npz"))
    return lambda: model.run(**inputs)


def with_jax(workload: str, folder: Path, weights: Path) -> Call:
    import jax

    exported = jax.export.deserialize(bytearray((folder / "export").read_bytes()))
    function = jax.jit(exported.call, donate_argnums=[3] * (workload == "gpt2"))
    on_device = read_tensors(weights, lambda array: jax.device_put(array).block_until_ready())
    return stepping(function, [on_device, *jax.device_put(arguments(workload))])


def with_onnx_runtime(workload: str, folder: Path, weights: Path) -> Call:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, THREADS
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    inputs = dict(np.load(folder / "inputs.npz"))
    return lambda: session.run(None, inputs)


def with_openvino(workload: str, folder: Path, weights: Path) -> Call:
    """OpenVINO is told the shapes, which is its fastest way."""
    import openvino

    core, inputs = openvino.Core(), dict(np.load(folder / "inputs.npz"))
    model = core.read_model(folder / "model.onnx")
    model.reshape({name: list(array.shape) for name, array in inputs.items()})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": THREADS}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs)


def reading_once(workload: str, folder: Path, weights: Path) -> Call:
    pool, arrays = ThreadPoolExecutor(THREADS), read_tensors(weights).values()
    pieces = [piece for a in arrays for piece in np.array_split(a.ravel(), 1 + a.size // 2**22)]
    return lambda: list(pool.map(np.max, (piece.view(np.int32) for piece in pieces)))


CONTENDERS = {
    "pjrtctx": lambda *args: ours(*args, plugins={}),
    "pjrtctx from ONNX": ours_from_onnx,
    "pjrtctx, symbolic": ours_symbolic,
    "JAX": with_jax,
    "ONNX Runtime": with_onnx_runtime,
    "OpenVINO": with_openvino,
    "passes off": lambda *args: ours(*args, plugins={}, optimize=False),
    "reading the weights": reading_once,
}

if __name__ == "__main__":
    contender, workload, *paths = sys.argv[1:]
    call = CONTENDERS[contender](workload, *map(Path, paths))
    for _ in sys.stdin:
        call()
        start, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < SECONDS or calls < 2:
            call()
            calls += 1
        print(elapsed / calls, flush=True)
    print(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
