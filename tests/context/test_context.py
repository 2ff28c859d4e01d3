import io
import logging
import os
import subprocess

import jax
import ml_dtypes
import numpy as np
import pytest
from support import ADD, build_library, floats, linux_only, python, write_tree

from pjrtctx import ArgumentError, Context, CreateOptions, ExecutionError, PlatformUnavailable
from pjrtctx._drivers.jaxlib import internals

pytestmark = [linux_only, pytest.mark.usefixtures("machine")]


def statuses(ctx, **keywords):
    return {report.target: report.status for report in ctx.report(**keywords)}


def test_a_machine_with_only_a_cpu_starts_no_child(monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    with Context() as ctx:
        platform = ctx.auto_platform()
        assert platform.target == "cpu"
        assert platform is ctx.platform("cpu") is ctx.platform_by_preferences(["cuda", "tpu"])
        assert statuses(ctx) == dict.fromkeys(["tpu", "neuron", "cuda", "rocm"], "no_hardware") | {
            "cpu": "ready"
        }


def test_the_inventory_marks_the_selected_target():
    with Context() as ctx, io.StringIO() as out:
        ctx.print_available_platforms(ctx.auto_platform(CreateOptions(cpu_device_count=2)), out)
        lines = out.getvalue().splitlines()
    (selected,) = (line for line in lines if "(selected)" in line)
    assert selected.startswith("* cpu")
    assert [line.split()[1] for line in lines if "device cpu" in line] == ["cpu:0:", "cpu:1:"]


def test_a_named_target_never_falls_back(monkeypatch):
    with pytest.raises(PlatformUnavailable, match="cuda: no NVIDIA device file"):
        Context().platform("cuda")
    with pytest.raises(PlatformUnavailable, match="no target 'gpu'; the targets are tpu"):
        Context().platform_by_preferences(["gpu"])
    monkeypatch.setenv("PJRTCTX_PLATFORM", "rocm")
    with pytest.raises(PlatformUnavailable, match="PJRTCTX_PLATFORM is rocm, but"):
        Context().auto_platform()


def test_other_options_for_an_open_platform_are_an_error():
    with Context() as ctx:
        platform = ctx.platform("cpu", CreateOptions(threads=1))
        assert ctx.auto_platform() is platform is ctx.platform("cpu", CreateOptions(threads=1))
        with pytest.raises(ArgumentError, match="already open with other options"):
            ctx.auto_platform(CreateOptions())


@pytest.mark.parametrize(
    "options",
    [
        {"cpu_device_count": 0},
        {"threads": True},
        {"visible_devices": [-1]},
        {"memory_fraction": 1.5},
        {"allocator": "best"},
        {"min_capability": 8.0},
        {"raw": {"cpu": {"name": None}}},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ArgumentError, match=f"CreateOptions.{next(iter(options))} must be"):
        CreateOptions(**options)


def test_a_plugin_is_loaded_once_per_process(standin, tmp_path):
    library = standin()
    (tmp_path / "link.so").symlink_to(library)
    first, second = (Context(plugins={"cpu": path}) for path in (library, tmp_path / "link.so"))
    assert first.plugin("cpu") is second.plugin("cpu")
    assert first.plugin("cpu").api_version == (0, 81)
    assert "ffi" in first.plugin("cpu").extensions
    assert library.with_suffix(".record").read_text().count("initialize") == 1


def test_the_order_of_preference(standin, monkeypatch):
    library = standin()
    with Context(plugins={"acme": library, "neuron": library}) as ctx:
        assert ctx.auto_platform().target == "neuron"
        assert ctx.platform_by_preferences(["cuda", "acme"]).target == "acme"
        assert ctx.platform_by_preferences(["cuda"]).target == "neuron"
        assert ctx.platform_by_preferences(["cpu", "acme"]).target == "cpu"
        assert ctx.memory_usage() == 2 * 1000
        monkeypatch.setenv("PJRTCTX_PLATFORM", "cpu")
        assert ctx.auto_platform().target == "cpu"


def test_only_what_is_asked_for_is_opened(standin, monkeypatch):
    library = standin()
    monkeypatch.setenv("PJRT_NAMES_AND_LIBRARY_PATHS", f"cuda:{library}")
    with Context(plugins={"acme": library}) as ctx:
        ctx.platform("cpu")
        assert statuses(ctx, probe=False)["acme"] == "unprobed"
        assert statuses(ctx, probe=False)["cuda"] == "no_hardware"
    assert not library.with_suffix(".record").exists()


@pytest.mark.parametrize("variable", ["PJRTCTX_PLUGINS", "PJRT_NAMES_AND_LIBRARY_PATHS"])
def test_variables_name_plugins(standin, monkeypatch, variable):
    library = standin()
    monkeypatch.setenv(variable, f"acme:{library}")
    assert Context().plugin("acme").path == str(library)
    monkeypatch.setenv(variable, "acme")
    with pytest.raises(ArgumentError, match=f"{variable} has 'acme'"):
        Context().auto_platform()


def test_an_entry_point_is_found_without_importing_it(standin, tmp_path, monkeypatch):
    files = {
        "acme-1.dist-info/entry_points.txt": "[jax_plugins]\nacme = jax_plugins.acme\n",
        "jax_plugins/acme/__init__.py": "raise SystemExit",
        "jax_plugins/acme/helper.so": "not the plugin",
    }
    write_tree(tmp_path, files)
    standin().rename(tmp_path / "jax_plugins/acme/plugin.so")
    monkeypatch.syspath_prepend(tmp_path)
    with Context() as ctx:
        assert ctx.auto_platform().target == "acme"


def test_three_devices_best_first_and_the_small_one_left_out(standin):
    with Context(plugins={"acme": standin(DEVICES=3)}) as ctx:
        platform = ctx.auto_platform(CreateOptions(min_memory=16 * 2**30))
        assert [(d.id, d.memory >> 30) for d in platform.devices] == [(2, 24), (1, 16)]
        assert platform.devices[0].memory_stats()["bytes_in_use"] == 1000
        assert platform.compile(ADD)(*floats(2, 4))[0].device.id == 2
        (report,) = (report for report in ctx.report() if report.target == "acme")
        assert report.devices[0].ineligible == "it has 8.0 GiB, and min_memory is 16.0 GiB"


def test_no_eligible_device(standin):
    with Context(plugins={"acme": standin()}) as ctx:
        with pytest.warns(RuntimeWarning, match="min_memory"):
            assert ctx.auto_platform(CreateOptions(min_memory=2**40)).target == "cpu"
        assert statuses(ctx)["acme"] == "ineligible"


def created_with(library):
    lines = library.with_suffix(".record").read_text().splitlines()
    return next(line for line in lines if line.startswith(f"create {os.getpid()} ")).split()[2:]


def test_a_gpu_gets_no_preallocation_by_default(standin):
    library = standin()
    Context(plugins={"cuda": library}).platform("cuda")
    assert created_with(library) == ["log_level=3", "preallocate=false", "memory_fraction=0.95"]


def test_options_and_the_log_level_reach_the_plugin(standin, caplog):
    caplog.set_level(logging.INFO, "pjrtctx")
    library, raw = standin(), {"rocm": {"node_id": 0}, "cuda": {"other": 1}}
    options = CreateOptions(
        preallocate=True, memory_fraction=0.5, allocator="bfc", visible_devices=[0], raw=raw
    )
    Context(plugins={"rocm": library}).platform("rocm", options)
    assert created_with(library) == [
        *("log_level=1", "platform_name=ROCM", "preallocate=true", "memory_fraction=0.5"),
        *("allocator=bfc", "visible_devices=0,", "node_id=0"),
    ]
    assert "TF_CPP_MIN_LOG_LEVEL" not in os.environ


def test_each_client_is_destroyed_once(standin):
    library = standin()
    code = """
        import sys, numpy, pjrtctx
        closed, dropped, left = (pjrtctx.Context(plugins={"cpu": sys.argv[1]}) for _ in range(3))
        buffers = [ctx.platform("cpu").put(numpy.ones(2)) for ctx in (closed, dropped, left)]
        closed.close()
        del dropped, buffers[1]
    """
    python(code, library)
    assert library.with_suffix(".record").read_text().count("destroy") == 3


def test_a_cpu_plugin_that_fails_to_load_gives_way_to_jaxlib(tmp_path):
    library = build_library(tmp_path / "empty.so", "-xc", os.devnull)
    with Context(plugins={"cpu": library}) as ctx:
        with pytest.warns(RuntimeWarning, match="using jaxlib's CPU client.*no GetPjrtApi"):
            ctx.auto_platform()
        assert ctx.plugin("cpu").path == "jaxlib"


def test_jaxlib_serves_without_the_plugin_and_leaves_jax_alone():
    done = python("""
        import jax, numpy as np, pjrtctx
        from jax._src import xla_bridge
        from support import identity

        pjrtctx._targets.cpu.Cpu.wheel_files = ()
        settings = dict(jax.config.values)
        ctx = pjrtctx.Context()
        (result,) = ctx.platform("cpu").compile(identity("tensor<f64>")).run(0.1)
        assert jax.config.values == settings and not xla_bridge.backends_are_initialized()
        print(ctx.plugin("cpu").path, result.item(), jax.numpy.ones(1).dtype)
    """)
    assert (done.stdout.strip(), done.stderr) == ("jaxlib 0.1 float32", "")


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.int4])
def test_jaxs_transfer_guard_does_not_reach_the_jaxlib_driver(dtype):
    with Context(plugins={"cpu": "jaxlib"}) as ctx, jax.transfer_guard("disallow_explicit"):
        buffer = ctx.platform("cpu").put(np.arange(3).astype(dtype))
        assert np.asarray(buffer).tolist() == [0, 1, 2]


def test_a_download_that_jaxlib_fails_gives_our_error(monkeypatch):
    def fail(array):
        raise internals.Failure("INTERNAL: the copy failed")

    monkeypatch.setattr(internals, "download", fail)
    with Context(plugins={"cpu": "jaxlib"}) as ctx:
        buffer = ctx.platform("cpu").put(floats(3))
        with pytest.raises(ExecutionError, match="the copy failed"):
            np.asarray(buffer)


@pytest.mark.parametrize(("quota", "threads"), [("100000 100000", None), ("max 100000", 1)])
def test_threads_follow_the_quota_and_the_option(machine, quota, threads):
    write_tree(machine, {"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/cpu.max": quota})
    code = f"""
        import os, pathlib, sys, pjrtctx
        pjrtctx._context.discovery.ROOT = pathlib.Path(sys.argv[1])
        before = len(os.listdir("/proc/self/task"))
        platform = pjrtctx.Context().auto_platform(pjrtctx.CreateOptions(threads={threads}))
        print(len(os.listdir("/proc/self/task")) - before)
    """
    assert int(python(code, machine).stdout) <= 3  # for N workers, XLA starts 2N or 2N + 1
