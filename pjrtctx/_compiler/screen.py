"""Tries bytecode in a child process, because damaged bytecode can crash jaxlib's reader."""

import subprocess
import sys
import tempfile
from importlib import import_module

from pjrtctx._targets.system import import_folders
from pjrtctx._types.errors import CompileError

PATIENCE_SECONDS, BYTES_PER_SECOND = 60, 10**6

# It imports only MLIR, which is much quicker than all of jaxlib. An ordinary exception is no
# crash: the parent will meet the same one, and explain it.
_CHILD = """
import contextlib, os, sys
sys.path += sys.argv[1:]
sys.modules["numpy"] = None
code = sys.stdin.buffer.read()
from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _chlo, _jax_mlir_ext, _mlirHlo, _sdy, _stablehlo
context, registry = ir.Context(), ir.DialectRegistry()
context.enable_multithreading(False)
context.emit_error_diagnostics = True
_jax_mlir_ext.register_dialects(registry)
context.append_dialect_registry(registry)
for dialect in (_stablehlo, _chlo, _sdy):
    dialect.register_dialect(context)
_mlirHlo.register_mhlo_dialect(context)
with contextlib.suppress(Exception):  # a damaged length must not use up the machine's memory
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2**31 + 100 * len(code),) * 2)
try:
    if b"StableHLO_v" in code[:64]:
        module = _stablehlo.deserialize_portable_artifact(context, code)
    else:
        module = ir.Module.parse(code, context)
    module.operation.verify()
    module.operation.get_asm(large_elements_limit=0, enable_debug_info=True, binary=True)
except MemoryError:
    os._exit(2)
finally:
    os._exit(0)
"""


def screen(bytecode: bytes) -> None:
    """Raises CompileError if reading `bytecode` would crash or hang this process."""
    command = [sys.executable, "-I", "-S", "-c", _CHILD, *map(str, import_folders())]
    with tempfile.TemporaryFile() as file:
        file.write(bytecode)
        file.seek(0)
        quiet = subprocess.DEVNULL
        child = subprocess.Popen(command, stdin=file, stdout=quiet, stderr=quiet)
    try:
        import_module("pjrtctx._compiler.ir.mlir")  # needed next, and as slow as the child
        survived = child.wait(PATIENCE_SECONDS + len(bytecode) / BYTES_PER_SECOND) in (0, 1)
    except subprocess.TimeoutExpired:
        survived = False
    finally:
        child.kill()
        child.wait()
    if not survived:
        raise CompileError(
            "the StableHLO bytecode is damaged, so badly that jaxlib's reader crashes on it. "
            "Download or export the model again"
        )
