"""Runs StableHLO's public test programs. Usage: stablehlo_suite.py FOLDER

Each program hands its result and the expected value to a `check.*` custom call.
"""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import pjrtctx

# The suite allows its reference interpreter 3 ULP. XLA's kernels are other approximations, and
# reorder sums, so their error is measured against the largest expected value.
CLOSE_IN_EPSILONS = 8


def widen(array):
    return array.astype(np.complex128) if array.dtype.kind in "cfV" else array


def expect_eq(actual, expected):
    np.testing.assert_array_equal(widen(actual), widen(expected), strict=True)


def expect_close(actual, expected):
    tolerance = CLOSE_IN_EPSILONS * float(ml_dtypes.finfo(expected.dtype).eps)
    actual, expected = widen(actual), widen(expected)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)


def expect_almost_eq(actual, expected):
    rounding = CLOSE_IN_EPSILONS * float(ml_dtypes.finfo(expected.dtype).eps)
    np.testing.assert_allclose(widen(actual), widen(expected), rtol=rounding, atol=0.001)


def run(platform, text):
    checked = []

    def counted(check):
        return lambda *arrays: checked.append(check(*arrays))

    checks = (expect_eq, expect_close, expect_almost_eq)
    callbacks = {f"check.{check.__name__}": counted(check) for check in checks}
    platform.compile(text, callbacks=callbacks).run()
    assert checked, "the program checked nothing"


def main(folder, stride=1):
    paths, failed = sorted(folder.rglob("*.mlir"))[::stride], 0
    with pjrtctx.Context(cache=False) as ctx:
        for path in paths:
            try:
                run(ctx.auto_platform(), path.read_text())
            except (AssertionError, pjrtctx.Error) as error:
                failed += 1
                print(f"{path.name}: {error}")
    print(f"{len(paths) - failed} passed, {failed} failed")
    return bool(failed or not paths)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
