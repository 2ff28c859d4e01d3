import pytest

from pjrtctx._kernels.native import INSTRUCTION_SET


@pytest.fixture(autouse=True)
def _needs_kernels():
    if INSTRUCTION_SET is None:
        pytest.skip("there are no kernels for this processor")
