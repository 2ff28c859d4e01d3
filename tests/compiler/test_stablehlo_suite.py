import os
import tarfile
from pathlib import Path

import pytest
import stablehlo_suite
from support import WHOLE

pytestmark = pytest.mark.suite


def test_every_program_passes(tmp_path):
    """STABLEHLO_TESTDATA is a folder of the suite's programs, or an archive of one."""
    assert os.environ.get("STABLEHLO_TESTDATA"), "see BUILD.md"
    source = Path(os.environ["STABLEHLO_TESTDATA"])
    if source.is_file():
        with tarfile.open(source) as archive:
            archive.extractall(tmp_path, filter="data")
    assert not stablehlo_suite.main(tmp_path if source.is_file() else source, 1 if WHOLE else 5)
