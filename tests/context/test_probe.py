import os
from pathlib import Path

import numpy as np
import pytest
from callback_cases import calling
from support import ADD, build_library, floats, free_port, linux_only, python, write_tree

from pjrtctx import CompileError, Context, ExecutionError, PlatformUnavailable

pytestmark = [linux_only, pytest.mark.sampled(4), pytest.mark.usefixtures("machine")]

A, B = floats(2, 4)


@pytest.mark.parametrize(
    ("fault", "macros", "words"),
    [
        ("ABORT_IN_CONSTRUCTOR", {}, "crashed.*standin: check failed"),
        ("ABORT_IN_INITIALIZE", {}, "crashed.*standin: check failed"),
        ("ABORT_IN_CREATE", {}, "crashed.*standin: check failed"),
        ("EXIT_IN_CREATE", {}, "ended a child process with status 0"),
        ("HANG_IN_CREATE", {}, r"did not answer within probe_timeout \(2 s\)"),
        ("FAIL_IN_INITIALIZE", {}, "INTERNAL: the firmware is too old"),
        ("DEVICE_BUSY", {}, "UNAVAILABLE: the device is busy"),
        ("CANNOT_COMPILE", {}, "NOT_FOUND: ptxas was not found"),
        ("FAIL_IN_EXECUTE", {}, "fell off the bus"),
        ("WRONG_ANSWER", {}, "wrong answer"),
        (
            "SHORT_TABLE",
            {},
            r"lacks .*PJRT_LoadedExecutable_Execute.*API 0\.81 and pjrtctx has 0\.",
        ),
        ("NULL_REQUIRED_ENTRY", {}, "lacks PJRT_Buffer_ToHostBuffer;"),
        ("NONE", {"MAJOR": 1}, r"API 1\.81 and pjrtctx has 0\."),
        ("NONE", {"MINOR": 40}, r"API 0\.40 and pjrtctx has 0\."),
    ],
)
def test_a_faulty_plugin_costs_only_its_target(standin, fault, macros, words):
    library = standin(fault, **macros)
    timeout = 2 if fault == "HANG_IN_CREATE" else 120
    with Context(plugins={"acme": library}, probe_timeout=timeout) as ctx:
        with pytest.warns(RuntimeWarning, match=f"(?s)using cpu.*acme: .*{words}") as warned:
            platform = ctx.auto_platform()
            assert ctx.auto_platform() is platform
        (warning,) = warned
        (report,) = (report for report in ctx.report() if report.target == "acme")
        assert (report.status, report.plugin) == ("failed", str(library))
        assert report.remedy
        assert str(report) in str(warning.message)
        np.testing.assert_array_equal(platform.compile(ADD).run(A, B)[0], A + B)
    assert str(library) not in Path("/proc/self/maps").read_text()


def test_a_missing_dependency_raises_for_a_named_target(standin, tmp_path):
    dependency = build_library(tmp_path / "libvendor.so", "-xc", os.devnull)
    library = standin("NONE", "-Wl,--no-as-needed", f"-L{tmp_path}", "-lvendor")
    dependency.unlink()
    with pytest.raises(PlatformUnavailable, match=r"libvendor\.so: cannot open shared object"):
        Context(plugins={"cuda": library}).platform("cuda")


@pytest.mark.parametrize(
    ("fault", "minor"),
    [
        *(("EXACT_SIZES", minor) for minor in (58, 64, 76, 81, 104)),
        ("GROWN_STRUCTS", 200),
        ("NULL_OPTIONAL_ENTRIES", 81),
        ("NO_EXTENSIONS", 81),
        ("SHORT_EXTENSION", 81),
    ],
)
def test_older_and_newer_plugins_work(standin, fault, minor):
    with Context(plugins={"cpu": standin(fault, MINOR=minor)}) as ctx:
        np.testing.assert_array_equal(ctx.platform("cpu").compile(ADD).run(A, B)[0], A + B)
        assert ctx.plugin("cpu").api_version == (0, minor)


def test_a_failed_run_keeps_the_plugins_code_and_text(standin):
    executable = Context(plugins={"cpu": standin("FAIL_IN_EXECUTE")}).platform("cpu").compile(ADD)
    with pytest.raises(ExecutionError, match="fell off the bus") as raised:
        executable(A, B)
    assert raised.value.code == "INTERNAL"


def test_a_success_is_remembered_until_something_changes(standin, machine, tmp_path):
    library = standin()
    write_tree(machine, {"dev/neuron0": "", "sys/module/neuron/version": "2.1"})

    def probes(**variables):
        record = library.with_suffix(".record")
        record.unlink(missing_ok=True)
        code = """
            import pathlib, sys, pjrtctx
            pjrtctx._context.discovery.ROOT = pathlib.Path(sys.argv[1])
            ctx = pjrtctx.Context(plugins={"neuron": sys.argv[2]}, cache=sys.argv[3])
            assert ctx.auto_platform().target == "neuron"
        """
        python(code, machine, library, tmp_path / "cache", **variables)
        return record.read_text().count("load") - 1

    assert [probes(), probes(), probes(UNRELATED=1), probes(NEURON_RT_CORES=1)] == [1, 0, 0, 1]
    for change in ({"sys/module/neuron/version": "2.2"}, {"dev/neuron1": ""}):
        write_tree(machine, change)
        assert probes() == 1
    library.touch()
    assert probes() == 1


@pytest.mark.parametrize("plugins", [{}, {"cpu": "jaxlib"}])
def test_a_bad_xla_flag_is_an_exception_that_names_it(plugins):
    code = f"""
        import pjrtctx
        try:
            print(pjrtctx.Context(plugins={plugins}).platform("cpu").target)
        except pjrtctx.PlatformUnavailable as error:
            print(error)
    """
    assert "xla_invented" in python(code, XLA_FLAGS="--xla_invented=1").stdout
    assert python(code, XLA_FLAGS="--xla_cpu_enable_fast_math=false").stdout.strip() == "cpu"


@pytest.mark.parametrize("plugins", [{}, {"cpu": "jaxlib"}])
def test_a_bad_xla_flag_set_after_opening_does_no_harm(plugins):
    code = f"""
        import os, pjrtctx
        from support import ADD, floats
        platform = pjrtctx.Context(plugins={plugins}, cache=False).platform("cpu")
        os.environ["XLA_FLAGS"] = "--xla_invented=1"
        print(platform.compile(ADD).run(*floats(2, 4))[0].shape)
    """
    assert python(code).stdout.strip() == "(4,)"


@pytest.mark.parametrize(
    ("target", "fault", "words"),
    [
        ("cpu", "NO_EXTENSIONS", "no FFI extension"),
        ("cpu", "SHORT_EXTENSION", "no FFI extension"),
        ("neuron", "NONE", "no way to call the host from neuron"),
        ("tpu", "NONE", "no way to call the host from tpu"),
    ],
)
def test_callbacks_are_refused_where_they_cannot_work(standin, target, fault, words):
    platform = Context(plugins={target: standin(fault)}).platform(target)
    with pytest.raises(CompileError, match=f"cannot bind the callback 'f': .*{words}"):
        platform.compile(calling([A], []), callbacks={"f": print})


@pytest.mark.parametrize("situation", ["held", "in a job"])
def test_no_child_competes_for_an_exclusive_device(standin, machine, situation):
    library = standin()
    write_tree(machine, {"dev/neuron0": ""})
    code = f"""
        import pathlib, sys, pjrtctx
        root = pjrtctx._context.discovery.ROOT = pathlib.Path(sys.argv[1])
        held = (root / "dev/neuron0").open() if sys.argv[3] == "held" else None
        job = None if held else pjrtctx.Job("127.0.0.1:{free_port()}", 1, 0)
        ctx = pjrtctx.Context(plugins={{"neuron": sys.argv[2]}}, cache=False)
        ctx.platform("neuron", pjrtctx.CreateOptions(job=job))
    """
    python(code, machine, library, situation)
    assert library.with_suffix(".record").read_text().count("load") == 1
