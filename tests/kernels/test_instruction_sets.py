"""Runs this folder's tests on other processors' kernels, so that any machine can check them."""

import platform
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from support import REPOSITORY, WHOLE, build_library, linux_only, python

from pjrtctx._kernels import _native

HERE = Path(__file__).parent
LARGE_OPERATORS = HERE.parent / "onnx_format/test_large_operators.py"
SHARED = "parallel.c", "profile.c"
PORTABLE = """
#include "kernel.h"
#define NAME {name}
#define LANES {lanes}
#define ROWS 8
#include "table.h"
"""


@pytest.fixture
def kernels(tmp_path):
    return shutil.copytree(REPOSITORY / "pjrtctx", tmp_path / "pjrtctx") / "_kernels"


def run_tests(
    kernels,
    name,
    lanes,
    *arguments,
    only="not (large_operators and (ranged or compiled))",
    **variables,
):
    (kernels / "portable.c").write_text(PORTABLE.format(name=name, lanes=lanes))
    build_library(
        kernels / Path(_native.__file__).name,
        *("-DEMULATED", "-Wno-psabi", f"-I{sysconfig.get_path('include')}", f"-I{kernels}"),
        *(kernels / each for each in ("portable.c", "module.c", "direct.c", *SHARED)),
        *arguments,
        "-lm",
    )
    code = """
        import sys; sys.path.insert(0, sys.argv[1])
        import pytest
        from pjrtctx._kernels import native
        assert native.PANEL_WIDTH == 2 * int(sys.argv[2])
        flags = ["-q", "-p", "no:cacheprovider", "-k", sys.argv[3]]
        sys.exit(pytest.main([*flags, *sys.argv[4:]]))
    """
    only += " and not test_instruction_sets"
    python(
        code, kernels.parent.parent, lanes, only, HERE, LARGE_OPERATORS, timeout=550, **variables
    )


@linux_only
@pytest.mark.emulated
@pytest.mark.sampled(4)
def test_the_width_of_avx512(kernels):
    run_tests(kernels, "emulated", 16, "-O1")


@linux_only
@pytest.mark.emulated
@pytest.mark.sampled(2)
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs the real instructions")
def test_avx2_even_where_there_is_avx512(kernels):
    run_tests(kernels, "unused", 8, "-O1", "-Davx2=emulated", kernels / "avx2.c")


@linux_only
@pytest.mark.emulated
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs the real instructions")
@pytest.mark.parametrize("variant", ["EVEX", "NO_VNNI"])
def test_integers_with_and_without_vnni(kernels, variant):
    flags = "-O1", "-Davx2=emulated", f"-D{variant}", kernels / "avx2.c"
    run_tests(kernels, "unused", 8, *flags, only="integer", WHOLE="1")


@linux_only
@pytest.mark.emulated
def test_neon_under_qemu(kernels):
    sources = HERE / "remote.c", *(kernels / each for each in ("neon.c", *SHARED))
    level = "-O3" if WHOLE else "-O1"  # which builds faster
    flags = level, "-ffp-contract=fast", "-fno-math-errno", "-static", "-DSERVER", f"-I{kernels}"
    subprocess.run(
        ["aarch64-linux-gnu-gcc", *flags, *sources, "-lm", "-o", kernels / "server"], check=True
    )
    run_tests(
        kernels, "local", 4, HERE / "remote.c", KERNEL_SERVER=f"qemu-aarch64 {kernels}/server"
    )
