"""Real models at one shape, on the selected platform, beside JAX, ONNX Runtime and OpenVINO.

Usage: models.py [WORKLOAD...]
"""

import runpy
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import contenders
import numpy as np
import onnx_models
import zoo
from huggingface_hub import hf_hub_download
from timing import EXAMPLES, report

ROUNDS = 15
SETTLE_SECONDS = 0.1  # for the threads that the last contender left spinning
PEERS = ["ONNX Runtime", *["OpenVINO"] * bool(find_spec("openvino"))]

# Each JAX export's example, and the contenders that only it has.
EXPORTS = {
    "minilm16": ("minilm", ["pjrtctx, symbolic", "pjrtctx from ONNX"]),
    "minilm128": ("minilm", ["pjrtctx, symbolic", "pjrtctx from ONNX"]),
    "resnet": ("resnet", ["pjrtctx from ONNX"]),
    "gpt2": ("gpt2", ["reading the weights"]),
}


def image(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)


VOICE = {"input": image(1, 576), "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
SENTENCE = {
    "input": np.arange(14, 60)[None],
    "input_lengths": np.array([46]),
    "scales": np.float32([0, 1, 0]),
}
PHOTO = {"image": image(1, 3, 224, 224)}
# How to get each ONNX file, and its inputs.
FILES = {
    "minilm-int8-16": (lambda: zoo.minilm("model_quantized"), zoo.tokens(1, 16)),
    "minilm-int8-128": (lambda: zoo.minilm("model_quantized"), zoo.tokens(1, 128)),
    "ocr-detection": (lambda: zoo.ocr("detection"), {"x": image(1, 3, 640, 640)}),
    "ocr-recognition": (lambda: zoo.ocr("recognition"), {"x": image(1, 3, 48, 320)}),
    "ocr-direction": (lambda: zoo.ocr("direction"), {"x": image(1, 3, 48, 192)}),
    "minilm-batch16": (zoo.minilm, zoo.tokens(16, 64)),
    "minilm-int8-batch8": (lambda: zoo.minilm("model_quantized"), zoo.tokens(8, 64)),
    "ocr-detection-960": (lambda: zoo.ocr("detection"), {"x": image(1, 3, 960, 960)}),
    "ocr-recognition-batch8": (lambda: zoo.ocr("recognition"), {"x": image(8, 3, 48, 320)}),
    "magika": (zoo.file_types, {"bytes": (image(1, 2048) * 256).astype(np.int32)}),
    "piper": (zoo.piper, SENTENCE),
    "voice": (zoo.voice_detector, VOICE),
    "detector": (zoo.detector, {"images": image(1, 3, 640, 640)}),
    **{name: (partial(zoo.classifier, name), PHOTO) for name in ("resnet50", "mobilenet2")},
    "resnet50-int8": (lambda: zoo.quantized(zoo.classifier("resnet50"), PHOTO), PHOTO),
    "mobilenet2-int8": (
        lambda: zoo.quantized(zoo.classifier("mobilenet2"), PHOTO, per_channel=True),
        PHOTO,
    ),
}


def example(workload: str) -> tuple[dict, Path]:
    """Returns the names in the workload's export script, and its weights' file."""
    script = runpy.run_path(str(EXAMPLES / EXPORTS[workload][0] / "export.py"))
    return script, Path(hf_hub_download(script["REPOSITORY"], "model.safetensors"))


def write_export(workload: str, folder: Path) -> Path:
    """Writes the export, its ONNX twin and that twin's inputs, and returns the weights' file."""
    (script, weights), inputs = example(workload), contenders.onnx_inputs(workload)
    np.savez(folder / "inputs.npz", **inputs)
    if workload.startswith("minilm"):
        script["export"](folder / "export", batch=1, tokens=int(workload.removeprefix("minilm")))
        (folder / "symbolic").mkdir()
        script["export"](folder / "symbolic/export")
        shutil.copy(zoo.minilm(), folder / "model.onnx")
        return weights
    script["export"](folder / ("both" if workload == "gpt2" else "export"))
    if workload == "gpt2":
        (folder / "both/decode").rename(folder / "export")
    graph = getattr(onnx_models, workload)
    (folder / "model.onnx").write_bytes(graph(contenders.read_tensors(weights), inputs))
    return weights


def measure(workload: str, folder: Path) -> tuple[dict[str, float], dict[str, float]]:
    """Returns each contender's seconds per call, and its peak MiB."""
    if workload in EXPORTS:
        weights = write_export(workload, folder)
        names = ["pjrtctx", *PEERS, "JAX", "passes off", *EXPORTS[workload][1]]
    else:
        weights, names, (get, inputs) = folder, ["pjrtctx from ONNX", *PEERS], FILES[workload]
        model = get()
        (folder / "model.onnx").write_bytes(model if type(model) is bytes else model.read_bytes())
        np.savez(folder / "inputs.npz", **inputs)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = {
        name: subprocess.Popen(
            [sys.executable, contenders.__file__, name, workload, folder, weights], **pipes
        )
        for name in names
    }
    times = {name: [] for name in names}
    for _ in range(ROUNDS + 1):
        for name, process in list(processes.items()):
            time.sleep(SETTLE_SECONDS)
            with suppress(BrokenPipeError):
                print(file=process.stdin, flush=True)
            if answer := process.stdout.readline():
                times[name].append(float(answer))
            elif name in PEERS:
                print(f"{workload}: {name} cannot run it")
                del processes[name], times[name]
            else:
                sys.exit(f"{workload}: {name} failed")
    peaks = {name: int(process.communicate()[0]) / 1024 for name, process in processes.items()}
    return {name: statistics.median(each[1:]) for name, each in times.items()}, peaks


def main(workloads: list[str]) -> None:
    ratios = {"the faster peer's": [], "JAX's": []}
    for workload in workloads:
        with tempfile.TemporaryDirectory() as scratch:
            times, peaks = measure(workload, Path(scratch))
        report(workload, times)
        print("  peak MiB:", ", ".join(f"{name} {peak:.0f}" for name, peak in peaks.items()))
        ours = next(iter(times.values()))
        ratios["the faster peer's"].append(ours / min(times[n] for n in PEERS if n in times))
        if "JAX" in times:
            ratios["JAX's"].append(ours / times["JAX"])
    for peer, each in ratios.items():
        if each:
            mean = statistics.geometric_mean(each)
            print(f"of {peer} time: geometric mean {mean:.2f}, worst {max(each):.2f}")


if __name__ == "__main__":
    main(sys.argv[1:] or [*EXPORTS, *FILES])
