"""Tests and times this machine's accelerator in a few minutes, and writes a report as it goes."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent.parent


def steps(rehearses, scratch):
    """Yields the name and the arguments of each step, the most important first."""
    pytest = ["-m", "pytest", "-qq", "-rf", "--tb=line"]
    chosen = "not gpu and not jaxlib" if rehearses else "gpu"
    on_device = [*pytest, "-k", chosen, "-m", "not (download or frameworks or suite)"]
    topics = "ranges", "decoders", "saved_graphs", "random"
    graphs = [f"tests/onnx_format/test_{name}.py" for name in topics]
    seconds, target = ("20", "cpu") if rehearses else ("150", "auto")
    fuzz = ["--seconds", seconds, "--output", scratch, "--target", target]
    yield "doctor", ["-m", "pjrtctx", "doctor"]
    yield "selection", ["examples/available_platforms.py"]
    yield "examples", [*pytest, "tests/test_examples.py", "-k", "spiral or tokens"]
    yield "callbacks", ["benchmarks/callbacks.py"]
    yield "conformance", [*on_device, "tests/conformance"]
    yield "node cases", [*on_device, "tests/onnx_format/test_node_cases.py"]
    yield "ranges and decoders", [*on_device, *graphs]
    yield "fuzzer", ["-m", "fuzz_onnx", *fuzz]
    for name in ("bert", "resnet", "whisper", "prompt", "decoding"):
        yield f"speed of {name}", ["benchmarks/pytorch.py", name, *["--tiny"] * rehearses]


def perform(name, arguments, report, deadline):
    """Appends each line as it comes, so that a step that runs out of time leaves its trace."""
    seconds = max(round(deadline - time.monotonic()), 1)
    command = ["timeout", "--kill-after=5", str(seconds), sys.executable, "-u", *arguments]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    with subprocess.Popen(command, cwd=ROOT, **output) as process:
        for line in process.stdout:
            report.write(f"[{name}] {line}")
    ending = {0: "passed", 124: "ran out of time"}.get(process.returncode, "FAILED")
    for file in (report, sys.stdout):
        print(f"[{name}] {ending}", file=file, flush=True)
    return not process.returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--seconds", type=int, default=450)
    parser.add_argument("--rehearse", action="store_true", help="run small forms of it on the CPU")
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [str(ROOT / "tests"), os.environ.get("PYTHONPATH", str(ROOT))]
    )
    os.environ.update(
        XLA_PYTHON_CLIENT_PREALLOCATE="false", ORT_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1"
    )
    end = time.monotonic() + options.seconds
    with (
        tempfile.TemporaryDirectory() as folder,
        options.report.open("w", buffering=1) as opened,
        ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
    ):
        passed = list(
            pool.map(lambda step: perform(*step, opened, end), steps(options.rehearse, folder))
        )
    print(f"Attach {options.report} to a bug report.")
    sys.exit(not all(passed))
