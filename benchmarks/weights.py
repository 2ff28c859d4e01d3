"""How the time to load weights grows with their number, and how much memory it takes."""

import runpy
import tempfile
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file
from timing import EXAMPLES, python, race, report

import pjrtctx
from pjrtctx import export

PEAK = """
import re, sys, pjrtctx
def kib(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
model, weights, cache = sys.argv[1:]
platform = pjrtctx.Context(cache=cache).platform("cpu")
empty = kib("VmRSS")
platform.load(model, weights=weights)
print(1024 * (kib("VmHWM") - empty))
"""


def growth(folder: Path) -> None:
    platform, loads = pjrtctx.Context(cache=folder / "cache").auto_platform(), {}
    for count in (1000, 100):
        weights = {f"layer.{n}.bias": np.full(1024, n, np.float32) for n in range(count)}
        model, file = folder / f"{count}.jaxexport", folder / f"{count}.safetensors"
        export.save(lambda w, x: sum(w.values(), x), model, weights, weights["layer.0.bias"])
        save_file(weights, file)
        loads[f"{count} tensors"] = lambda model=model, file=file: platform.load(
            model, weights=file
        )
    report("loading, with a warm cache", race(loads, calls=1))


def peak(folder: Path) -> None:
    model, x = folder / "model", np.ones((2, 1024), np.float32)
    for count in (1, 5, 200):
        weights = {f"w{n}": np.ones((1024, 102_400 // count), np.float32) for n in range(count)}
        export.save(lambda ws, x: sum(x @ w for w in ws.values()), model, weights, x)
        save_file(weights, folder / "w.safetensors")
        np.savez(folder / "w.npz", **weights)
        for file in (folder / "w.safetensors", folder / "w.npz"):
            _, warm = (int(python(PEAK, model, file, folder / "cache")) for _ in range(2))
            print(f"peak for 400 MiB in {count} matrices, {file.suffix}: {warm / 400 / 2**20:.2f}")


def shared_scalar(folder: Path) -> None:
    def layers(ws: dict[str, jax.Array], x: jax.Array) -> jax.Array:
        return sum(x @ (ws[f"w{n}"] * ws["s"]) for n in range(100))

    weights = {f"w{n}": np.ones((1024, 1024), np.float32) for n in range(100)}
    weights["s"], files = np.array(2, np.float32), (folder / "model", folder / "w.safetensors")
    export.save(layers, files[0], weights, np.ones((2, 1024), np.float32))
    save_file(weights, files[1])
    _, warm = (int(python(PEAK, *files, folder / "cache")) for _ in range(2))
    print(f"peak for 400 MiB in matrices that share a scalar: {warm / 400 / 2**20:.2f}")


def eight_shapes(folder: Path) -> None:
    minilm = runpy.run_path(str(EXAMPLES / "minilm/export.py"))
    stored = load_file(hf_hub_download(minilm["REPOSITORY"], "model.safetensors"))
    ids = jax.ShapeDtypeStruct(
        jax.export.symbolic_shape("b, n", constraints=["n <= 512"]), np.int32
    )
    for dtype in (np.float32, ml_dtypes.bfloat16):
        weights = {name: w.astype(dtype) for name, w in stored.items() if w.dtype == np.float32}
        export.save(minilm["embed"], folder / "minilm", weights, ids, ids)
        save_file(weights, file := folder / f"{dtype.__name__}.safetensors")
        with pjrtctx.Context(cache=False) as context:
            platform = context.auto_platform()
            model = platform.load(folder / "minilm", weights=file)
            model.specialize(b=[1, 4], n=[1, 16, 50, 128])
            # The CPU plugin keeps no count of its memory, so this asks the weights' owner.
            buffers = {entry.buffer for entry in platform._store.entries.values()}
            share = sum(np.asarray(each).nbytes for each in buffers) / file.stat().st_size
        print(f"MiniLM's {dtype.__name__} weights after eight shapes: {share:.2f} of their file")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        growth(Path(scratch))
        peak(Path(scratch))
        shared_scalar(Path(scratch))
        eight_shapes(Path(scratch))
