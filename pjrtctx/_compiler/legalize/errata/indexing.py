"""Errata for gathers, scatters, and dynamic slices and updates."""

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.mlir import Operation, stablehlo
from pjrtctx._compiler.legalize.errata import barriers


def give_scatter_an_index(op: Operation) -> None:
    """Scatters into index 0 of a new leading axis instead."""
    numbers = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    if numbers.scattered_dims_to_operand_dims:
        return
    count = len(op.results)
    shape = list(op.operands[count].type.shape)
    shape[numbers.index_vector_dim] = 1
    op.operands[count] = arrays.filled(0, op.operands[count], shape)
    op.attributes["scatter_dimension_numbers"] = stablehlo.ScatterDimensionNumbers.get(
        numbers.update_window_dims,
        [0, *(axis + 1 for axis in numbers.inserted_window_dims)],
        [axis + 1 for axis in numbers.input_batching_dims],
        numbers.scatter_indices_batching_dims,
        [0],
        numbers.index_vector_dim,
    )
    for at, result in enumerate(op.results):
        shape = result.type.shape
        op.operands[at] = arrays.reshape(op.operands[at], [1, *shape])
        result.set_type(arrays.shaped(result, [1, *shape]))
        with mlir.rewriting(result) as replace:
            replace(arrays.reshape(result, shape))


def widen_indices(op: Operation) -> None:
    for at in _index_positions(op):
        index = op.operands[at]
        element = index.type.element_type
        if (element.width >= 32 and not element.is_unsigned) or not index.type.has_static_shape:
            continue
        if element.width == 64:  # any index this large is clamped, or out of bounds
            index = mlir.elementwise("minimum", index, arrays.filled(2**62, index))
        op.operands[at] = arrays.cast(index, "i32" if element.width < 32 else "i64")


def _index_positions(op: Operation) -> range:
    if op.name == "stablehlo.scatter":
        return range(len(op.results), len(op.results) + 1)
    return range(2 if op.name == "stablehlo.dynamic_update_slice" else 1, len(op.operands))


def separate_nested_slices(op: Operation) -> None:
    """XLA turns a gather or scatter of one index into a dynamic slice or update."""
    sliced = ("stablehlo.dynamic_slice", "stablehlo.gather")
    for at in range(len(op.results)):
        if any(origin.name in sliced for origin in barriers.origins(op.operands[at])):
            barriers.hide_operand(op, at)


def finish_update(op: Operation) -> None:
    for result in op.results:
        barriers.hide(result)
