import itertools
import os
import random
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings
from support import CPU_PLUGIN, REPOSITORY, SAMPLE, WHOLE, build_library, export

from pjrtctx import CompileOptions, Context
from pjrtctx._context import discovery

pytest.register_assert_rewrite("callback_cases")

os.environ["JAX_PLATFORMS"] = "cpu"  # JAX is the oracle, and must leave the GPU to us
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # also for the processes that tests start

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_terminal_summary(terminalreporter):
    if not WHOLE:
        terminalreporter.write_line(f"To repeat this sample of the tests, set SAMPLE={SAMPLE}")


@pytest.hookimpl(trylast=True)  # after the tiers are chosen
def pytest_collection_modifyitems(items):
    """Unless WHOLE is set, a test marked `sampled(n)` runs for one in each n of its cases."""
    seen = Counter()

    def is_kept(item):
        if WHOLE or not (marker := item.get_closest_marker("sampled")):
            return True
        test = f"{item.path.name} {item.originalname}"
        group, place = divmod(seen[test], marker.args[0])
        seen[test] += 1
        # Each group has its own offset, because a fixed stride can skip one value of a parameter.
        return place == random.Random(f"{SAMPLE} {test} {group}").randrange(marker.args[0])

    items[:] = filter(is_kept, items)


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("PJRT", "XLA_FLAGS", "TF_CPP_")):
                patch.delenv(name)
        patch.setenv("PJRTCTX_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        # Padding that leaks into a result then shows as NaN. "all" would hide kernels' patterns.
        patch.setenv("PJRTCTX_POISON_PADDING", "inputs")
        yield


@pytest.fixture(scope="session")
def cpu(_isolated_environment):
    with Context() as ctx:
        yield ctx.platform("cpu")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """The root of a made-up machine, which starts with no accelerator."""
    root = tmp_path / "machine"
    root.mkdir()
    monkeypatch.setattr(discovery, "ROOT", root)
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)  # importing jax sets it
    for name in ("ROCM_PATH", "HIP_PATH", "CUDA_HOME", "CUDA_PATH", "TPU_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    return root


@pytest.fixture(scope="session")
def standin(tmp_path_factory):
    """Builds a stand-in plugin, which notes what it is asked in a `.record` file beside it."""
    folder, numbers = tmp_path_factory.mktemp("standin plugins"), itertools.count()

    def build(fault="NONE", *link, **macros):
        library = folder / f"standin{next(numbers)}.so"
        record = library.with_suffix(".record")
        macros |= {"FAULT": fault, "REAL_PLUGIN": f'"{CPU_PLUGIN}"', "RECORD": f'"{record}"'}
        return build_library(
            library,
            f"-I{REPOSITORY}/pjrtctx/_drivers/native",
            *(f"-D{name}={value}" for name, value in macros.items()),
            REPOSITORY / "plugins/standin_plugin.c",
            *link,
        )

    return build


@pytest.fixture
def load(cpu, tmp_path):
    """Exports and loads `function(weights, x)`. Returns the model and the program that it runs."""

    def load(function, weights, x, bind=None):
        export(tmp_path / "m", function, weights, x, platforms=["cpu"])
        options = CompileOptions(dump_to=tmp_path / "dump")
        model = cpu.load(tmp_path / "m", weights=bind or weights, options=options)
        latest = max((tmp_path / "dump").glob("*-final.mlir"), key=lambda p: p.stat().st_mtime_ns)
        return model, latest.read_text()

    return load


@pytest.fixture(scope="session", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def accelerator_or_cpu(request, _isolated_environment):
    with Context() as ctx:
        platform = ctx.platform("cpu") if request.param == "cpu" else ctx.auto_platform()
        assert (platform.target == "cpu") == (request.param == "cpu")
        yield platform
