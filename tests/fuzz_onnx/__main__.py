"""Runs the ONNX fuzzer. Each failure is shrunk, and saved as a model with an npz for each size."""

import numpy as np
from fuzz import campaign
from fuzz.runner import Runner

from fuzz_onnx.check import case, difference, shrink
from fuzz_onnx.generator import graph


def attempt(runner: Runner, seed, folder):
    opset, results = graph(seed)
    if finding := runner.check(case(opset, results)):
        smallest = shrink(opset, results, lambda tried: runner.finds(finding, tried))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "model.onnx").write_bytes(smallest.model)
        for index, feed in enumerate(smallest.feeds):
            np.savez(folder / f"feed{index}.npz", **feed)
    return finding


if __name__ == "__main__":
    campaign.main("fuzz_onnx", __doc__, difference, attempt)
