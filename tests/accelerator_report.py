"""Tests and times this machine's accelerator in a few minutes, and writes a report as it goes."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent

running, turn = set(), threading.Lock()


def steps(rehearses, scratch):
    """Yields the name and the arguments of each step, the most important first."""
    pytest = ["-m", "pytest", "-qq", "-rf", "--tb=short"]
    chosen = "not gpu and not jaxlib" if rehearses else "gpu"
    on_device = [*pytest, "-k", chosen, "-m", "not (download or frameworks or suite)"]
    topics = "ranges", "decoders", "saved_graphs", "random", "edges"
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
    libraries = [f"tests/onnx_format/test_{name}.py" for name in ("cudnn", "cublas")]
    yield (
        "cuDNN, cuBLAS and PyTorch's tensors",
        [*on_device, *libraries, "tests/vendor/test_on_a_card.py"],
    )
    yield "ONNX fuzzer", ["-m", "fuzz_onnx", *fuzz]
    yield "StableHLO fuzzer", ["-m", "fuzz", *fuzz]
    for dtype in ("float32",) if rehearses else ("float16", "float32"):
        for name in ("bert", "resnet", "whisper", "prompt", "decoding"):
            timed = ["benchmarks/pytorch.py", name, dtype, "--asks", *["--tiny"] * rehearses]
            yield f"speed of {name} in {dtype}", timed
    yield "speed of the CPU", ["benchmarks/cores.py", "--asks", *["--tiny"] * rehearses]


@contextmanager
def alone(process):
    """Pauses the other steps, which would disturb a timing."""

    def tell_others(number):
        for other in running - {process}:
            with suppress(ProcessLookupError):
                os.killpg(other.pid, number)

    with turn:
        tell_others(signal.SIGSTOP)
        try:
            yield
        finally:
            tell_others(signal.SIGCONT)


def perform(name, arguments, report, deadline):
    """Appends each line as it comes, so that a step that runs out of time leaves its trace."""
    seconds = max(round(deadline - time.monotonic()), 1)
    command = ["timeout", "--kill-after=5", str(seconds), sys.executable, "-u", *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with turn:
        process = subprocess.Popen(command, cwd=ROOT, errors="replace", process_group=0, **pipes)
        running.add(process)
    with process, ExitStack() as quiet:
        for line in process.stdout:
            if line == "May the other steps pause?\n":
                quiet.enter_context(alone(process))
                with suppress(BrokenPipeError):
                    os.write(process.stdin.fileno(), b"\n")
            elif line == "They may go on.\n":
                quiet.close()
            else:
                report.write(f"[{name}] {line}")
        running.remove(process)
    ending = {0: "passed", 124: "ran out of time"}.get(process.returncode, "FAILED")
    for file in (report, sys.stdout):
        print(f"[{name}] {ending}", file=file, flush=True)
    return not process.returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--seconds", type=int, default=450)
    parser.add_argument("--only", default="", help="run the steps that have this in their name")
    parser.add_argument("--rehearse", action="store_true", help="run small forms of it on the CPU")
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [str(ROOT / "tests"), os.environ.get("PYTHONPATH", str(ROOT))]
    )
    os.environ.update(
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
        ORT_DISABLE_TELEMETRY="1",
        HF_HUB_OFFLINE="1",
        OMP_NUM_THREADS="2",
        TORCHINDUCTOR_COMPILE_THREADS="2",
    )
    end = time.monotonic() + options.seconds
    with (
        tempfile.TemporaryDirectory() as folder,
        options.report.open("w", buffering=1) as opened,
        ThreadPoolExecutor(len(os.sched_getaffinity(0)) * 3 // 2) as pool,
    ):
        chosen = (step for step in steps(options.rehearse, folder) if options.only in step[0])
        passed = list(pool.map(lambda step: perform(*step, opened, end), chosen))
    print(f"Attach {options.report} to a bug report.")
    sys.exit(not all(passed))
