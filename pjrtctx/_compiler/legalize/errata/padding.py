"""Errata for padding. After them, no operation has negative padding."""

import numpy as np

from pjrtctx._compiler.ir import arrays
from pjrtctx._compiler.ir.arrays import integers, listed
from pjrtctx._compiler.ir.mlir import Operation, Value, ir, stablehlo
from pjrtctx._compiler.legalize.errata import barriers

_EDGES = ("edge_padding_low", "edge_padding_high")


def crop_by_slicing(pad: Operation) -> None:
    low, high = (listed(pad, name) for name in _EDGES)
    if min([0, *low, *high]) < 0 and pad.result.type.has_static_shape:
        x, fill = pad.operands
        cropped = _pad_then_crop(x, fill, low, high, listed(pad, "interior_padding"))
        pad.operands[0] = cropped
        for name in (*_EDGES, "interior_padding"):
            pad.attributes[name] = integers([0] * len(low))


def crop_before_window(op: Operation) -> None:
    padding = np.array(listed(op, "padding"), np.int64).reshape(-1, 2)
    cropped, x = (padding < 0).any(axis=1), op.operands[0]
    if not cropped.any() or not x.type.has_static_shape or 0 in op.results[0].type.shape:
        return
    if op.name == "stablehlo.convolution":
        numbers = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
        axes, name = list(numbers.input_spatial_dimensions), "lhs_dilation"
        fills = [arrays.filled(0, x, [])]
    else:
        axes, name = list(range(x.type.rank)), "base_dilations"
        fills = list(op.operands)[len(op.results) :]
    dilations = np.array(listed(op, name, [1] * len(axes)))
    explicit = np.zeros((3, x.type.rank), np.int64)
    explicit[:, axes] = np.vstack([padding.T, dilations - 1]) * cropped
    for at, fill in enumerate(fills):
        op.operands[at] = _pad_then_crop(op.operands[at], fill, *explicit.tolist())
    op.attributes["padding"] = ir.DenseElementsAttr.get(padding * ~cropped[:, None])
    op.attributes[name] = integers(np.where(cropped, 1, dilations).tolist())


def dilate_before_convolution(op: Operation) -> None:
    """XLA takes such an axis for one of groups, and aborts when it swaps the two operands."""
    x, kernel = op.operands
    numbers = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    axes = list(numbers.input_spatial_dimensions)
    if not x.type.has_static_shape or max(factors := listed(op, "lhs_dilation"), default=1) == 1:
        return
    taps = np.take(kernel.type.shape, list(numbers.kernel_spatial_dimensions))
    padding = np.reshape(listed(op, "padding", [0, 0] * len(axes)), (-1, 2))
    strides = listed(op, "window_strides", [1] * len(axes))
    is_affected = (taps == factors) & (taps - 1 == strides) & ~padding.any(axis=1)
    if is_affected.any():
        gaps, none = np.zeros(x.type.rank, np.int64), [0] * x.type.rank
        gaps[axes] = (taps - 1) * is_affected
        op.operands[0] = arrays.pad(x, arrays.filled(0, x, []), none, none, gaps.tolist())
        op.attributes["lhs_dilation"] = integers(np.where(is_affected, 1, factors).tolist())
        barriers.hide_operand(op, 0)


def hide_pad_from_window(window: Operation) -> None:
    """XLA takes such a pair for a broadcast, whatever the window's own padding and dilation."""
    pads = (op for op in barriers.origins(window.operands[0]) if op.name == "stablehlo.pad")
    if any(1 in pad.operands[0].type.shape for pad in pads):
        barriers.hide_operand(window, 0)


def _pad_then_crop(
    x: Value, fill: Value, low: list[int], high: list[int], gaps: list[int]
) -> Value:
    x = arrays.pad(x, fill, [max(n, 0) for n in low], [max(n, 0) for n in high], gaps)
    ends = [size + min(n, 0) for size, n in zip(x.type.shape, high, strict=True)]
    return arrays.section(x, [max(-n, 0) for n in low], ends)
