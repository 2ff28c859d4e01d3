"""Builds the C extensions and cffi's view of the ABI. The metadata is in pyproject.toml."""

import os
import sys
from pathlib import Path

import numpy
from setuptools import Extension, setup

NATIVE, KERNELS = Path("pjrtctx/_drivers/native"), Path("pjrtctx/_kernels")
# Whatever Python was built with. tests/sanitize asks for less, which builds faster.
OPTIMIZATION = os.environ.get("PJRTCTX_OPTIMIZATION", "-O3")
UNIX_FLAGS = [OPTIMIZATION, "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden", "-g1"]


def extension(name: str, folder: Path) -> Extension:
    return Extension(
        name,
        sources=sorted(path.as_posix() for path in folder.glob("*.c")),
        depends=sorted(path.as_posix() for path in {*folder.glob("*.h"), *NATIVE.glob("*.h")}),
        libraries=[] if sys.platform == "win32" else ["m"],
        include_dirs=[numpy.get_include()],
        extra_compile_args=["/std:c11"] if sys.platform == "win32" else UNIX_FLAGS,
    )


setup(
    ext_modules=[
        extension("pjrtctx._drivers._native", NATIVE),
        extension("pjrtctx._kernels._native", KERNELS),
    ],
    cffi_modules=[f"{NATIVE.as_posix()}/build_abi.py:ffi"],
)
