"""The CPU on 1, 4 and 16 cores, beside ONNX Runtime. It needs PyTorch, and no download."""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from timing import alone, onnx_runtime, race, report

import pjrtctx

COUNTS = 1, 4, 16
CASES = ("bert", 1), ("bert", 8), ("resnet", 1)


def export(folder, is_tiny):
    import torch
    from pytorch import prepared

    torch.set_grad_enabled(False)
    for name, batch in CASES[:1] if is_tiny else CASES:
        module, inputs = prepared(name, batch, torch.float32, is_tiny)
        path = folder / f"{name}, batch {batch}.onnx"
        torch.onnx.export(module, tuple(inputs), path, verbose=False)
        np.save(path.with_suffix(".npy"), inputs[0].cpu().numpy())


def compare(folder, count, asks):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])
    platform = pjrtctx.Context(cache=False).platform("cpu", pjrtctx.CreateOptions(threads=count))
    runtime, races = onnx_runtime(), {}
    options = runtime.SessionOptions()
    options.intra_op_num_threads = count
    options.add_session_config_entry("session.force_spinning_stop", "1")  # during our turn
    for path in sorted(folder.glob("*.onnx")):
        model, x = platform.load(path), np.load(path.with_suffix(".npy"))
        session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        theirs = partial(session.run, None, {session.get_inputs()[0].name: x})
        wanted = theirs()[0]
        np.testing.assert_allclose(model.run(x), wanted, atol=1e-3 * abs(wanted).max())
        races[path.stem] = {"pjrtctx": partial(model.run, x), "ONNX Runtime": theirs}
    with alone(asks):
        for name, work in races.items():
            report(f"{name}, on {count} of the cores", race(work, min(count, 4), rounds=3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--asks", action="store_true", help="wait for a line before each timing")
    parser.add_argument("--tiny", action="store_true", help="one layer and one case")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    if given.child:
        sys.exit(compare(Path(given.child[0]), int(given.child[1]), given.asks))
    with tempfile.TemporaryDirectory() as scratch:
        export(Path(scratch), given.tiny)
        for count in sorted({min(each, len(os.sched_getaffinity(0))) for each in COUNTS}):
            subprocess.run([*sys.orig_argv, "--child", scratch, str(count)], check=True)
