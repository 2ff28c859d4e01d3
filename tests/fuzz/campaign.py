"""The command line that the fuzzers share."""

import argparse
import itertools
import sys
import time
from pathlib import Path

from fuzz.runner import Runner


def main(name, description, difference, attempt):
    """`attempt(runner, seed, folder)` returns what is wrong, if anything, and saves it there."""
    parser = argparse.ArgumentParser(prog=name, description=description)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--programs", type=int, help="stop after this many")
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--jaxlib", action="store_true", help="use jaxlib's CPU client")
    parser.add_argument("--target", default="cpu", help="such as cuda, or auto")
    parser.add_argument("--output", type=Path, default=Path("build", name))
    options = parser.parse_args()

    runner = Runner({"cpu": "jaxlib"} if options.jaxlib else {}, difference, options.target)
    deadline, passed, failed = time.monotonic() + options.seconds, 0, 0
    for seed in itertools.islice(itertools.count(options.seed), options.programs):
        if time.monotonic() > deadline:
            break
        if finding := attempt(runner, seed, folder := options.output / str(seed)):
            print(f"{folder}: {finding}", flush=True)
        passed, failed = passed + (not finding), failed + bool(finding)
    runner.close()
    print(f"{passed} passed, {failed} failed")
    sys.exit(failed > 0)
