"""Builds the kernels with another processor's vector width, so that any machine can check them."""

import shutil
import sysconfig
from pathlib import Path

import pytest
from support import REPOSITORY, build_library, linux_only, python

from pjrtctx._kernels import _native

SOURCE = """
#include "kernel.h"
#define NAME emulated
#define LANES {lanes}
#define ROWS 8
#include "table.h"
"""


@linux_only
@pytest.mark.sampled(2)
@pytest.mark.parametrize("lanes", [16, 4], ids=["as AVX-512", "as NEON"])
def test_another_width(tmp_path, lanes):
    kernels = shutil.copytree(REPOSITORY / "pjrtctx", tmp_path / "pjrtctx") / "_kernels"
    (kernels / "emulated.c").write_text(SOURCE.format(lanes=lanes))
    build_library(
        kernels / Path(_native.__file__).name,
        *("-O1", "-DEMULATED", "-Wno-psabi", f"-I{sysconfig.get_path('include')}"),
        *(kernels / name for name in ("emulated.c", "module.c", "parallel.c", "profile.c")),
        "-lm",
    )
    code = """
        import sys; sys.path.insert(0, sys.argv[1])
        import pytest
        from pjrtctx._kernels import native
        assert native.PANEL_WIDTH == 2 * int(sys.argv[3])
        flags = ["-q", "-p", "no:cacheprovider", "-k", "not test_instruction_sets"]
        sys.exit(pytest.main([*flags, sys.argv[2]]))
    """
    python(code, tmp_path, Path(__file__).parent, lanes, timeout=500)
