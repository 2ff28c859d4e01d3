"""Writes out replica groups that are given as a mesh's axes, which older plugins cannot read."""

from typing import Any

import numpy as np

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.mlir import Module, ir, sdy, stablehlo

COLLECTIVES = tuple(
    f"stablehlo.{name}"
    for name in ("all_gather", "all_reduce", "all_to_all", "collective_broadcast", "reduce_scatter")
)


def expand(module: Module) -> None:
    for op in mlir.walk(module, *COLLECTIVES):
        groups = op.attributes["replica_groups"]
        if stablehlo.ReplicaGroupMeshAxesAttr.isinstance(groups):
            listed = _groups(module, stablehlo.ReplicaGroupMeshAxesAttr(groups))
            op.attributes["replica_groups"] = ir.DenseElementsAttr.get(np.ascontiguousarray(listed))


def _groups(module: Module, groups: Any) -> np.ndarray[Any, Any]:
    sizes, device_ids = _mesh(module, groups.mesh)
    devices = np.array(device_ids or range(np.prod(list(sizes.values()), dtype=int)), np.int64)
    coordinates = dict(
        zip(sizes, np.unravel_index(np.arange(len(devices)), list(sizes.values())), strict=True)
    )
    within, count = np.zeros_like(devices), 1
    for axis in map(stablehlo.AxisRefAttr, groups.axes):
        part = axis.sub_axis_info and stablehlo.SubAxisInfoAttr(axis.sub_axis_info)
        before, size = (part.pre_size, part.size) if part else (1, sizes[axis.name])
        stride = sizes[axis.name] // (before * size)
        digit = coordinates[axis.name] // stride % size
        coordinates[axis.name] = coordinates[axis.name] - digit * stride
        within, count = within * size + digit, count * size
    # What is left of a device's coordinates is its group.
    return devices[np.lexsort([within, *reversed(coordinates.values())])].reshape(-1, count)


def _mesh(module: Module, mesh: Any) -> tuple[dict[str, int], list[int]]:
    dialect = stablehlo
    if isinstance(mesh, ir.FlatSymbolRefAttr):
        mesh, dialect = ir.SymbolTable(module.operation)[mesh.value].attributes["mesh"], sdy
    mesh = dialect.MeshAttr(mesh)
    axes = map(dialect.MeshAxisAttr, mesh.axes)
    return {axis.name: axis.size for axis in axes}, list(mesh.device_ids or ())
