"""Runs the fuzzer. Each failure is shrunk, and saved in the layout of tests/data/faults."""

import argparse
import itertools
import sys
import time
from pathlib import Path

import numpy as np

from fuzz.generator import program
from fuzz.graph import case
from fuzz.layers import layer_case
from fuzz.runner import Runner


def save(folder, failing):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.mlir").write_text(failing.text)
    groups = {"weight": failing.weights, "in": failing.arguments, "out": failing.expected}
    named = {f"{kind}{n}": a for kind, arrays in groups.items() for n, a in enumerate(arrays)}
    np.savez(folder / "case.npz", **named)


def main():
    parser = argparse.ArgumentParser(prog="fuzz", description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--programs", type=int, help="stop after this many")
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--jaxlib", action="store_true", help="use jaxlib's CPU client")
    parser.add_argument("--output", type=Path, default=Path("build/fuzz"))
    options = parser.parse_args()

    runner = Runner({"cpu": "jaxlib"} if options.jaxlib else {})
    deadline, passed, failed = time.monotonic() + options.seconds, 0, 0
    for seed in itertools.islice(itertools.count(options.seed), options.programs):
        if time.monotonic() > deadline:
            break
        results = program(seed) if seed % 10 else None  # every tenth is a layer
        tried = case(results) if results else layer_case(seed // 10)[0]
        if finding := runner.check(tried):
            smallest = case(runner.shrink(results, finding)) if results else tried
            save(options.output / str(seed), smallest)
            print(f"{options.output / str(seed)}: {finding}", flush=True)
        passed, failed = passed + (not finding), failed + bool(finding)
    runner.close()
    print(f"{passed} passed, {failed} failed")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
