"""How far two sets of results are apart."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pjrtctx._tools.values import named
from pjrtctx._types.dtypes import Array
from pjrtctx._types.spec import describe


def compare(
    actual: Mapping[str, Array],
    expected: Mapping[str, Array],
    *,
    rtol: float = 1e-4,
    atol: float = 1e-5,
) -> dict[str, Any]:
    """Compares two sets of arrays. Integers must be equal, and NaN matches only NaN.

    Args:
        actual: The arrays to check, by name.
        expected: The right arrays, by the same names.
        rtol: The error that is allowed in proportion to an expected value.
        atol: The error that is allowed in addition.

    Returns:
        A dict in which `matches` says whether all agree, and `differences` has the largest errors
        of each array.
    """
    rows = [
        {"name": name, **_difference(actual.get(name), expected.get(name), rtol, atol)}
        for name in {**named(actual), **named(expected)}
    ]
    return {"matches": all(row["matches"] for row in rows), "differences": rows}


def _difference(
    actual: Array | None, expected: Array | None, rtol: float, atol: float
) -> dict[str, Any]:
    types = ["missing" if a is None else describe(a.shape, a.dtype) for a in (actual, expected)]
    if actual is None or expected is None or types[0] != types[1]:
        return {"matches": False, "problem": "{}, where {} is expected".format(*types)}
    if actual.dtype.kind in "OSU":  # text
        apart = 0.0 if np.array_equal(actual, expected) else np.inf
        return {"matches": not apart, "max_absolute_error": apart, "max_relative_error": apart}
    is_exact = actual.dtype.kind in "biu"
    wide = object if actual.dtype.itemsize == 8 and is_exact else np.complex128
    a, b = actual.ravel().astype(wide), expected.ravel().astype(wide)
    with np.errstate(all="ignore"):
        same = (a == b) | ((a != a) & (b != b))
        error = np.where(
            same, 0, np.nan_to_num(abs(a - b).astype(float), nan=np.inf, posinf=np.inf)
        )
        size = np.nan_to_num(abs(b).astype(float), posinf=0)
        relative = np.where(same, 0, error / size)
    return {
        "matches": bool((same if is_exact else error <= atol + rtol * size).all()),
        "max_absolute_error": float(error.max(initial=0)),
        "max_relative_error": float(relative.max(initial=0)),
    }
