"""Runs the fuzzer. Each failure is shrunk, and saved in the layout of tests/data/faults."""

import numpy as np

from fuzz import campaign
from fuzz.generator import program
from fuzz.graph import case
from fuzz.layers import layer_case
from fuzz.runner import difference
from fuzz.symbolic import symbolic_case


def save(folder, failing):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.mlir").write_text(failing.text)
    groups = {"weight": failing.weights, "in": failing.arguments, "out": failing.expected}
    named = {f"{kind}{n}": a for kind, arrays in groups.items() for n, a in enumerate(arrays)}
    np.savez(folder / "case.npz", **named)


def attempt(runner, seed, folder):
    if seed % 10 == 5:  # these have symbolic sizes, and are not shrunk
        if finding := runner.check(tried := symbolic_case(seed // 10)):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "model.jaxexport").write_bytes(tried.export)
        return finding
    results = program(seed) if seed % 10 else None  # every tenth is a layer
    tried = case(results) if results else layer_case(seed // 10)[0]
    if finding := runner.check(tried):
        save(folder, case(runner.shrink(results, finding)) if results else tried)
    return finding


if __name__ == "__main__":
    campaign.main("fuzz", __doc__, difference, attempt)
