"""Which custom calls need a handler, and a program that asks a plugin whether it has one."""

import re

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.mlir import Module, ir
from pjrtctx._compiler.legalize import versions
from pjrtctx._compiler.sites import HOST_HANDLER
from pjrtctx._kernels.native import RESERVED_PREFIX
from pjrtctx._types.errors import CompileError

TYPED_FFI = 4

# Instructions to the compiler that only look like calls. XLA names most of them like `Sharding`.
_COMPILERS_OWN = re.compile(
    r"(chlo|mhlo|stablehlo|xla|local_xla)\.|__|annotate_device_placement$|shape_assertion$"
    r"|(Sharding|SPMD|TopK|ApproxTopK|PartialReduce|AllocateBuffer|CreateBuffer|Pin|Unpin|MoveTo"
    r"|LayoutConstraint|PadToStatic|SliceToDynamic|Qr|Eigh|ProductOfElementary|LuDecomposition)"
    r"([A-Z]|$)"
)
_FROM_JAX = re.compile(r"xla_(ffi_)?(partitioned_|buffer_)?python_\w+_callback")


def refuse_reserved(module: Module) -> None:
    """These refer to functions in the process that made the program, and would crash this one."""
    for name in map(mlir.target, mlir.custom_calls(module)):
        if _FROM_JAX.fullmatch(name):
            raise CompileError(
                f"the program has one of JAX's own callbacks ({name}), which cannot leave JAX; "
                "use pjrtctx.export.tap or host_call"
            )
        if name == HOST_HANDLER or name.startswith(RESERVED_PREFIX):
            raise CompileError(f"the custom call name {name} is reserved")


def needed(module: Module) -> dict[str, bool]:
    """The names that need a handler, and whether they follow XLA FFI, as a native one must."""
    return {
        name: "mhlo.backend_config" in op.attributes
        or getattr(mlir.attribute(op, "api_version"), "value", 1) == TYPED_FFI
        for op in mlir.custom_calls(module)
        if (name := mlir.target(op)) != HOST_HANDLER and not _COMPILERS_OWN.match(name)
    }


def lone_call(name: str, stablehlo_version: str | None) -> bytes:
    """Returns a program that compiles only where `name` has a handler."""
    with mlir.new_context():
        module = ir.Module.parse("func.func @main() { return }")
        with ir.InsertionPoint.at_block_begin(mlir.body(mlir.functions(module)["main"])):
            call = mlir.ffi_call(name, [], [ir.Type.parse("tensor<i8>")])
            call.attributes["has_side_effect"] = ir.BoolAttr.get(True)
        return versions.serialize(module, versions.version_for(stablehlo_version))
