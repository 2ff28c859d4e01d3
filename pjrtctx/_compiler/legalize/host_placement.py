"""Drops requests to compute or store on the host, for a program that runs there anyway."""

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.mlir import Module, ir

_ATTRIBUTES = "mhlo.frontend_attributes"


def drop(module: Module) -> None:
    for op in mlir.walk(module):
        if op.name == "stablehlo.custom_call" and mlir.target(op) == "annotate_device_placement":
            mlir.replace(op, list(op.operands))
        elif "_xla_compute_type" in (listed := mlir.attribute(op, _ATTRIBUTES) or ()):
            del op.attributes[_ATTRIBUTES]
            if others := {a.name: a.attr for a in listed if a.name != "_xla_compute_type"}:
                op.attributes[_ATTRIBUTES] = ir.DictAttr.get(others)
