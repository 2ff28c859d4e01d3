"""Warnings that point at the user's code."""

import sys
import warnings
from itertools import takewhile
from traceback import walk_stack


def warn(message: str) -> None:
    """Warns from the line of the user's code that called pjrtctx."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
    depth = sum(1 for _ in takewhile(lambda name: name.startswith("pjrtctx."), modules))
    warnings.warn(message, RuntimeWarning, stacklevel=depth + 1)
