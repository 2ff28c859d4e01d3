"""The vendors' rules, on made-up /dev, /sys and /opt trees."""

import os

import pytest
from support import build_library, linux_only, python, write_tree

from pjrtctx import Context, CreateOptions, DeviceInfo
from pjrtctx._targets import cpu, cuda, system
from pjrtctx._targets.cuda_libraries import Libraries
from pjrtctx._targets.rocm import Rocm
from pjrtctx._targets.rocm_cards import Card
from pjrtctx._targets.rocm_installation import find_installation
from pjrtctx._targets.target import BFLOAT16, FLOAT16, FLOAT32, Target, shared_dtype

pytestmark = linux_only

KFD = "sys/class/kfd/kfd/topology/nodes"
AMD_CPU = {"dev/kfd": "", f"{KFD}/0/properties": "simd_count 0\ngfx_target_version 0"}


def amd(version):
    return {**AMD_CPU, f"{KFD}/1/properties": f"simd_count 304\ngfx_target_version {version}"}


def pci(vendor, device, function=0):
    folder = f"sys/bus/pci/devices/0000:00:04.{function}"
    return {f"{folder}/vendor": vendor + "\n", f"{folder}/device": device + "\n"}


@pytest.fixture(autouse=True)
def site(machine, tmp_path, monkeypatch):
    """The only place where wheels and programs are looked for."""
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.setattr(system, "import_folders", lambda: [folder])
    monkeypatch.setenv("PATH", str(folder / "bin"))
    return folder


def reports():
    return {r.target: r for r in Context(cache=False).report(probe=False) if r.target != "cpu"}


def present():
    return {target for target, report in reports().items() if report.status != "no_hardware"}


@pytest.mark.parametrize(
    ("files", "targets"),
    [
        ({"dev/nvidiactl": ""}, {"cuda"}),
        ({"dev/nvidia0": ""}, {"cuda"}),
        ({"dev/dxg": ""}, {"cuda", "rocm"}),
        (amd(90402), {"rocm"}),
        (AMD_CPU, set()),
        ({name: text for name, text in amd(90402).items() if name != "dev/kfd"}, set()),
        ({"dev/neuron0": ""}, {"neuron"}),
        *(
            (pci("0x1ae0", f"0x00{chip}"), {"tpu"})
            for chip in ("27", "56", "5e", "62", "63", "6f", "76", "7c", "83")
        ),
        (pci("0x1ae0", "0x0042"), set()),  # Google's network card
        (pci("0x8086", "0x0063"), set()),
        (pci("0x1ae0", "0x0063", function=1), set()),
    ],
)
def test_presence(machine, files, targets):
    write_tree(machine, files)
    assert present() == targets


@pytest.mark.parametrize(("suffix", "target"), [("cu130", "cuda"), ("rocm7.1", "rocm")])
def test_torch_settles_the_vendor_under_wsl(machine, site, suffix, target):
    write_tree(machine, {"dev/dxg": ""})
    (site / f"torch-2.9.1+{suffix}.dist-info").mkdir()
    assert present() == {target}


@pytest.mark.parametrize(
    ("files", "remedy"),
    [({"dev/neuron0": ""}, "AWS's own index"), ({"dev/nvidia0": ""}, "the cuda13 extra")],
)
def test_hardware_without_a_plugin_warns_once_with_the_remedy(machine, files, remedy):
    write_tree(machine, files)
    with Context() as ctx, pytest.warns(RuntimeWarning, match=f"not installed.*{remedy}") as warned:
        assert ctx.auto_platform().target == ctx.auto_platform().target == "cpu"
    assert len(warned) == 1


def test_a_device_file_that_cannot_be_opened(machine, monkeypatch):
    write_tree(machine, amd(90402))
    monkeypatch.setattr(os, "access", lambda *_: False)  # root can open anything
    assert "render or video" in reports()["rocm"].remedy


@pytest.mark.parametrize(("driver", "wheel"), [("590.44.01", "cuda13"), ("550.54.15", "cuda12")])
def test_the_driver_chooses_between_cuda_wheels(machine, site, driver, wheel):
    version = f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Tue"
    write_tree(machine, {"dev/nvidiactl": "", "proc/driver/nvidia/version": version})
    write_tree(site, {f"jax_plugins/xla_cuda{n}/xla_cuda_plugin.so": "" for n in (12, 13)})
    assert f"xla_{wheel}" in reports()["cuda"].plugin


def test_tpu_library_path(machine, monkeypatch):
    write_tree(machine, pci("0x1ae0", "0x0063"))
    monkeypatch.setenv("TPU_LIBRARY_PATH", "/absent/libtpu.so")
    assert reports()["tpu"].plugin == "/absent/libtpu.so"


@pytest.mark.parametrize(
    ("capability", "kind", "dtype"),
    [
        ((5, 3), "Tegra X1", FLOAT32),
        ((6, 1), "GeForce GTX 1080", FLOAT32),
        ((7, 0), "Tesla V100", FLOAT16),
        ((7, 5), "Tesla T4", FLOAT16),
        ((7, 5), "GeForce GTX 1660 Ti", FLOAT32),
        ((8, 0), "A100", BFLOAT16),
        ((12, 0), "GeForce RTX 5090", BFLOAT16),
    ],
)
def test_nvidia_preferred_dtype(capability, kind, dtype):
    assert cuda.preferred_dtype(capability, kind) == dtype


def card(**fields):
    return DeviceInfo(**{"target": "x", "id": 0, "kind": "", "preferred_dtype": FLOAT32} | fields)


def test_devices_share_the_dtype_that_all_handle():
    assert shared_dtype(card(preferred_dtype=dtype) for dtype in (BFLOAT16, FLOAT16)) == FLOAT16


@pytest.mark.parametrize(("gib", "eligible"), [(3.7, True), (3.5, False)])
def test_min_memory_allows_for_the_drivers_share(machine, gib, eligible):
    device, options = card(memory=int(gib * 2**30)), CreateOptions(min_memory=4 * 2**30)
    assert (Target("x", machine).objection(device, options) is None) == eligible


@pytest.mark.parametrize(
    ("major", "capability", "words"),
    [(12, "5.2", "needs 5.3"), (12, "6.1", None), (13, "7.0", "cuda12 extra"), (13, "10.0", None)],
)
def test_nvidia_eligibility(machine, site, major, capability, words):
    target = cuda.Cuda("cuda", machine)
    target._libraries = Libraries(site / f"jax_plugins/xla_cuda{major}/plugin.so", machine)
    objection = target.objection(card(capability=capability), CreateOptions())
    assert words in objection if words else objection is None


def test_the_wheels_toolkit_wins_over_the_systems(machine, site):
    toolkit = {"bin/ptxas": "", "nvvm/libdevice/libdevice.10.bc": ""}
    plugin = site / "jax_plugins/xla_cuda13/plugin.so"
    assert "ptxas and libdevice were not found" in cuda.Cuda("", machine).diagnose(plugin, "")[0]
    for folder in (machine / "usr/local/cuda", site / "nvidia/cu13"):
        write_tree(folder, toolkit)
        assert Libraries(plugin, machine).toolkit == folder


def test_the_wheels_libraries_win_and_a_shadow_is_named(site, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    for version, folder in ((2, site / "nvidia/cu13/lib"), (1, tmp_path / "old")):
        (tmp_path / "source.c").write_text(f"int version(void) {{ return {version}; }}")
        build_library(
            folder / "libcudart.so.13", "-Wl,-soname,libcudart.so.13", tmp_path / "source.c"
        )
    code = """
        import ctypes, pathlib, sys
        from pjrtctx._targets.cuda_libraries import Libraries
        libraries = Libraries(pathlib.Path(sys.argv[1]), pathlib.Path("/"))
        early = libraries.loaded_shadows()
        libraries.load()
        print(ctypes.CDLL("libcudart.so.13").version(), *early, *libraries.search_path_shadows())
    """
    plugin, old = site / "jax_plugins/xla_cuda13/plugin.so", tmp_path / "old/libcudart.so.13"
    assert python(code, plugin, LD_LIBRARY_PATH=old.parent).stdout.startswith(f"2 {old} can shadow")
    assert python(code, plugin, LD_PRELOAD=old).stdout.startswith(f"1 {old} was loaded first")


@pytest.mark.parametrize(
    ("name", "version", "family", "apu", "override"),
    [
        ("gfx803", 80003, "GCN", False, None),
        ("gfx90a:sramecc+:xnack-", 90010, "CDNA", False, None),
        ("gfx90c", 90012, "GCN", True, None),
        ("gfx942", 90402, "CDNA", False, None),
        ("gfx1010", 100100, "RDNA", False, "10.3.0"),
        ("gfx1030", 100300, "RDNA", False, None),
        ("gfx1035", 100305, "RDNA", True, "10.3.0"),
        ("gfx1103", 110003, "RDNA", True, "11.0.0"),
        ("gfx1151", 110501, "RDNA", True, "11.0.0"),
        ("gfx1201", 120001, "RDNA", False, None),
    ],
)
def test_amd_cards(name, version, family, apu, override):
    found = Card.from_name(name)
    assert found == Card.from_version(version)
    assert (found.family, found.is_apu, found.override) == (family, apu, override)
    assert Card.from_name("gfx000") is None


def test_an_override_is_suggested_and_never_set(machine):
    write_tree(machine, amd(100301))
    assert Rocm("rocm", machine).diagnose("", "") == [
        "gfx1031 often works with HSA_OVERRIDE_GFX_VERSION=10.3.0"
    ]
    assert "HSA_OVERRIDE_GFX_VERSION" not in os.environ


@pytest.mark.parametrize(
    "file", ["TensileLibrary_lazy_gfx942.dat", "gfx942/TensileLibrary_lazy_gfx942.dat.zlib"]
)
def test_hipblaslt_support(tmp_path, monkeypatch, file):
    write_tree(tmp_path, {f"lib/hipblaslt/library/{file}": ""})
    assert Card(0x942).has_hipblaslt([tmp_path])
    assert not Card(0x90A).has_hipblaslt([tmp_path])
    monkeypatch.setenv("HIPBLASLT_TENSILE_LIBPATH", str(tmp_path / "lib/hipblaslt/library"))
    assert Card(0x942).has_hipblaslt([])


@pytest.mark.parametrize(
    ("version", "words"),
    [
        ("7.14.0", "Install the rocm extra, which fits ROCm 7.14.0"),
        ("10.0.1", "Install the rocm10 extra, which fits ROCm 10.0.1"),
        ("7.2.0", "is older than the current plugins need. Install ROCm 7.14"),
    ],
)
def test_the_remedy_names_the_extra_for_the_installed_rocm(machine, version, words):
    write_tree(machine, {**amd(90402), "opt/rocm/lib/x": "", "opt/rocm/.info/version": version})
    assert words in reports()["rocm"].remedy


def test_the_order_in_which_rocm_is_found(machine, site, monkeypatch):
    def install(name, version):
        write_tree(machine / name, {"lib/x": "", "bin/hipconfig": "", ".info/version": version})
        return machine / name

    assert find_installation(machine) is None
    install("opt/rocm-6.4.0", "6.4.0-47"), install("opt/rocm-6.10.0", "6.10.0-1")
    assert find_installation(machine).version == (6, 10, 0)
    (machine / "opt/rocm").symlink_to("rocm-6.4.0")
    assert find_installation(machine).version == (6, 4, 0)
    for variable, version in (("HIP_PATH", (7, 0)), ("ROCM_PATH", (7, 1))):
        monkeypatch.setenv(variable, str(install(variable, "{}.{}".format(*version))))
        assert find_installation(machine).version == version
    (hipconfig := install("on path", "7.2") / "bin/hipconfig").chmod(0o755)
    (site / "bin").mkdir()
    (site / "bin/hipconfig").symlink_to(os.path.relpath(hipconfig, site / "bin"))
    assert find_installation(machine).version == (7, 2)
    write_tree(site, {"_rocm_sdk_core/x": "", "rocm_sdk_core-7.9.0.dist-info/x": ""})
    assert find_installation(machine).version == (7, 9, 0)


def test_under_wsl_the_systems_runtime_is_loaded_first_and_globally(
    machine, standin, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", os.defpath)
    write_tree(
        machine, {"dev/dxg": "", "hsa.c": "int hsa;", "use.c": "extern int hsa; int *p = &hsa;"}
    )
    build_library(machine / "opt/rocm/lib/libhsa-runtime64.so", machine / "hsa.c")
    code = """
        import pathlib, sys, pjrtctx
        pjrtctx._context.discovery.ROOT = pathlib.Path(sys.argv[1])
        print(pjrtctx.Context(plugins={"rocm": sys.argv[2]}).platform("rocm").target)
    """
    assert python(code, machine, standin("NONE", machine / "use.c")).stdout.strip() == "rocm"


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "250000 100000"}, 3),
        ({"proc/self/cgroup": "0::/a", "sys/fs/cgroup/a/cpu.max": "max 100000"}, 64),
        (
            {
                "proc/self/cgroup": "5:memory:/a\n4:cpu,cpuacct:/a",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            4,
        ),
    ],
)
def test_the_cpu_quota(machine, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    write_tree(machine, files)
    assert cpu.usable_cores(machine) == cores
