"""Small inputs, on which a node packs its weights as it will for real ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pjrtctx._graph.graph import Node
from pjrtctx._types.dtypes import Array

SIDE = 16  # of a picture


def first_input(node: Node, others: Sequence[Any]) -> Array | None:
    """`others` has the node's other inputs, with None for those that are not constants."""
    is_quantized = node.kind.startswith(("Dequantized", "QLinear"))  # with a scale and a zero first
    weight, attributes = next(iter(others[2 * is_quantized :]), None), node.attributes
    if getattr(weight, "ndim", 0) < 2 or attributes.get("transA"):
        return None
    shape, dtype = weight.shape, weight.dtype  # type: ignore[union-attr]
    match node.kind:
        case "MatMul" | "Gemm" | "FusedMatMul" | "FusedGemm":
            return np.zeros((1, shape[-1 if attributes.get("transB") else -2]), dtype)
        case "MatMulInteger" | "MatMulIntegerToFloat":
            return np.zeros((1, shape[-2]), np.uint8)
        case "DynamicQuantizeMatMul" | "Attention":
            return np.zeros((1, 1, shape[0]), np.float32)
        case "DequantizedGemm" | "QLinearMatMul":
            return np.zeros((1, shape[-1 if attributes.get("transB") else -2]), np.uint8)
        case "MatMulNBits":
            return np.zeros((1, attributes["K"]), np.float32)
        case "Conv" | "FusedConv" | "ConvInteger" | "DequantizedConv" | "QLinearConv":
            channels, sides = shape[1] * attributes.get("group", 1), [SIDE] * (len(shape) - 2)
            return np.zeros((1, channels, *sides), dtype if dtype.kind == "f" else np.uint8)
    return None
