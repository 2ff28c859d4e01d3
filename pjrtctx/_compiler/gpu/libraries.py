"""Arranges the work of cuBLAS and cuDNN, so that XLA adds no copies around their kernels."""

from pjrtctx._compiler.ir import arrays, matmuls, mlir
from pjrtctx._compiler.ir.constants import ConstantAnalysis
from pjrtctx._compiler.ir.mlir import Module, Operation, Value, ir, stablehlo
from pjrtctx._compiler.legalize.errata import barriers
from pjrtctx._types.options import XlaOverride

TILE_ROWS = 8
LEAST_WEIGHTS = 2**16  # below which one fused kernel does a single row sooner than cuBLAS
FLOATS = ("f16", "bf16", "f32")
# What goes into CUDA graphs. XLA's own list lacks convolutions.
IN_GRAPHS = "CONDITIONAL,CONVOLUTION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION"


def store_weights(main: Operation, constants: ConstantAnalysis) -> None:
    """Stores matrices as [free, contracted], the only order that the tensor cores take in TF32."""
    for op in _with_weights(main, constants):
        left, right = matmuls.sides(op)
        if constants.can_replace(right.value) and matmuls.is_only_multiplied(right.value):
            with ir.InsertionPoint(op):
                stored = right.stored_as(right.batch, right.free, right.contracted)
                mlir.replace(op, [matmuls.product(op, left, stored)])


def store_filters(main: Operation, constants: ConstantAnalysis) -> None:
    """Stores a convolution's weights with their input channels last, as cuDNN reads them."""
    for op in mlir.walk(main, "stablehlo.convolution"):
        x, weight = op.operands
        if x in constants or not constants.can_replace(weight) or len(mlir.users(weight)) > 1:
            continue
        axes = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
        taps, last = list(axes.kernel_spatial_dimensions), weight.type.rank - 1
        order = [axes.kernel_output_feature_dimension, *taps, axes.kernel_input_feature_dimension]
        with ir.InsertionPoint(op):
            op.operands[1] = arrays.transpose(weight, order)
        op.attributes["dimension_numbers"] = stablehlo.ConvDimensionNumbers.get(
            *(axes.input_batch_dimension, axes.input_feature_dimension),
            axes.input_spatial_dimensions,
            *(last, 0, list(range(1, last))),
            *(axes.output_batch_dimension, axes.output_feature_dimension),
            axes.output_spatial_dimensions,
        )


def compute_inputs_once(main: Operation, constants: ConstantAnalysis) -> None:
    """A matmul's input must be stored anyway, but XLA would compute it again for each user."""
    for op in _with_weights(main, constants):
        _store(op.operands[0])


def keep_single_rows(main: Operation, constants: ConstantAnalysis) -> None:
    """XLA writes a matmul of one row as a sum, and may then give it to only a few threads."""
    for op in mlir.walk(main, *matmuls.NAMES):
        left, right = matmuls.sides(op)
        is_large = right.size(right.free + right.contracted) >= LEAST_WEIGHTS
        if left.batch or left.size(left.free) != 1 or not is_large or op.result in constants:
            continue
        if op not in _with_weights(op, constants):  # such as int4, which the sum reads as it is
            _store(op.result)
            continue
        with ir.InsertionPoint(op):
            depth = [left.value.type.shape[axis] for axis in left.contracted]
            row = arrays.reshape(left.arranged(left.contracted, left.free), [1, *depth])
            rows = arrays.pad_to_multiple(row, 0, TILE_ROWS)
            tile = matmuls.Side.of(rows, [], list(range(1, 1 + len(depth))))
            y = matmuls.product(op, tile, right)
            first = arrays.section(y, [0] * y.type.rank, [1, *y.type.shape[1:]])
            mlir.replace(op, [arrays.reshape(first, op.result.type.shape)])


def xla_options(module: Module) -> dict[str, XlaOverride]:
    # XLA would join the weights of matmuls that share their input, anew in each run.
    options: dict[str, XlaOverride] = {"xla_gpu_dot_merger_threshold_mb": 0}
    if mlir.walk(module, "stablehlo.convolution"):
        options["xla_gpu_enable_command_buffer"] = IN_GRAPHS
    return options


def _with_weights(root: Operation, constants: ConstantAnalysis) -> list[Operation]:
    return [
        op
        for op in mlir.walk(root, *matmuls.NAMES)
        if matmuls.is_ordinary(op, constants)
        and constants.is_storable(op.operands[1])
        and arrays.has_type(op.operands[1], *FLOATS)
    ]


def _store(value: Value) -> None:
    op = mlir.producer(value)
    if op and op.name != "stablehlo.optimization_barrier":
        barriers.hide(value)
