"""What the tests share: making programs, and running code in another process."""

import os
import socket
import subprocess
import sys
import sysconfig
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest

REPOSITORY = Path(__file__).parent.parent
EXPORTS = REPOSITORY / "tests/data/exports"
SITE_PACKAGES = Path(sysconfig.get_path("purelib"))
CPU_PLUGIN = SITE_PACKAGES / "xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so"
WHOLE = bool(os.environ.get("WHOLE"))  # or a sample of the slow tests
# Which sample that is. It follows the commit, so that every case has its turn in CI.
SAMPLE = os.environ.get("SAMPLE") or subprocess.getoutput("git rev-parse --short HEAD")[:12]
PLATFORMS = ("cpu", "cuda", "rocm", "tpu")

whole_only = pytest.mark.skipif(not WHOLE, reason="only `make test-all` runs this slow test")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the CPU plugin")

ADD = """
func.func @main(%a: tensor<4xf32>, %b: tensor<4xf32>) -> tensor<4xf32> {
  %sum = stablehlo.add %a, %b : tensor<4xf32>
  return %sum : tensor<4xf32>
}"""

# Takes about a second for each 100 million steps, and no compiler can shorten it.
LOOP = """
func.func @main(%steps: tensor<i64>) -> tensor<f32> {
  %zero = stablehlo.constant dense<0> : tensor<i64>
  %one = stablehlo.constant dense<1> : tensor<i64>
  %start = stablehlo.constant dense<0.5> : tensor<f32>
  %end:2 = stablehlo.while(%i = %zero, %x = %start) : tensor<i64>, tensor<f32>
  cond {
    %more = stablehlo.compare LT, %i, %steps : (tensor<i64>, tensor<i64>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %next = stablehlo.add %i, %one : tensor<i64>
    %y = stablehlo.cosine %x : tensor<f32>
    stablehlo.return %next, %y : tensor<i64>, tensor<f32>
  }
  return %end#1 : tensor<f32>
}"""


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def identity(type):
    return f"func.func @main(%x: {type}) -> {type} {{ return %x : {type} }}"


def lower(function, *args, platform="cpu", **jit_options):
    import jax

    traced = jax.jit(function, keep_unused=True, **jit_options).trace(*args)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def export(path, function, *args, platforms=PLATFORMS, **kwargs):
    import jax

    exported = jax.export.export(jax.jit(function), platforms=platforms)(*args, **kwargs)
    path.write_bytes(exported.serialize())
    return path


def saved_case(folder):
    """An export's inputs, and the results that its framework gave."""
    with np.load(folder / "case.npz") as case:
        return tuple([case[k] for k in sorted(case) if k.startswith(end)] for end in ("in", "out"))


def assert_gives_saved_results(model, folder):
    inputs, expected = saved_case(folder)
    result = model.run(*inputs)
    results = result if isinstance(result, tuple | list) else [result]
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5, strict=True)


def environment(**variables):
    paths = [str(REPOSITORY / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    inherited = {n: v for n, v in os.environ.items() if n != "TF_CPP_MIN_LOG_LEVEL"}  # jax set it
    return {**inherited, "PYTHONPATH": os.pathsep.join(paths), **variables}


def python(code, *args, status=0, prefix=(), timeout=240, **variables):
    """Runs `code` in a new interpreter, which must end with `status`."""
    command = [*prefix, sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    env = environment(**{name: str(value) for name, value in variables.items()})
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == status, f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def build_library(output, *arguments):
    output.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", output, *arguments], check=True)
    return output


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def executables(model):
    """Returns the executables that a model has ready, the most recently used last."""
    return [each.executable for each in model._runner.programs()]


def before_each_compile(monkeypatch, action):
    """Calls `action` with the CompileSpec of each program that is not found in the cache."""
    from pjrtctx._runtime.compiler import Compiler

    def build(compiler, source, spec, build=Compiler._build):
        action(spec)
        return build(compiler, source, spec)

    monkeypatch.setattr(Compiler, "_build", build)


def wait_for_background():
    for thread in threading.enumerate():
        if thread.name == "pjrtctx-improve":
            thread.join()


def held_bytes(*models):
    """Returns the size of the distinct weights that the models' executables hold."""
    ready = [each for model in models for each in executables(model)]
    buffers = {entry.buffer for executable in ready for _, entry in executable._weights}
    return sum(np.asarray(buffer).nbytes for buffer in buffers)
