"""Builds the C extension and cffi's view of the ABI. The metadata is in pyproject.toml."""

import os
import sys
from pathlib import Path

import numpy
from setuptools import Extension, setup

NATIVE = Path("pjrtctx/_drivers/native")
# Whatever Python was built with. tests/sanitize asks for less, which builds faster.
OPTIMIZATION = os.environ.get("PJRTCTX_OPTIMIZATION", "-O3")
UNIX_FLAGS = [OPTIMIZATION, "-ffp-contract=fast", "-fvisibility=hidden"]

setup(
    ext_modules=[
        Extension(
            "pjrtctx._drivers._native",
            sources=sorted(path.as_posix() for path in NATIVE.glob("*.c")),
            depends=sorted(path.as_posix() for path in NATIVE.glob("*.h")),
            libraries=[] if sys.platform == "win32" else ["m"],
            include_dirs=[numpy.get_include()],
            extra_compile_args=["/std:c11"] if sys.platform == "win32" else UNIX_FLAGS,
        )
    ],
    cffi_modules=[f"{NATIVE.as_posix()}/build_abi.py:ffi"],
)
