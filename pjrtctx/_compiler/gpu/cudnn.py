"""Writes XLA's custom call for cuDNN's attention."""

import json
from typing import Any

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.mlir import Value, ir

HEAD_SIZES = range(8, 257, 8)  # before Hopper it stops at 128, and the compile then falls back
BY_TOKEN = [0, 2, 1, 3]  # swaps the heads with the tokens


def attend(
    q: Value,
    k: Value,
    v: Value,
    scale: float,
    key_count: Value | None,
    bias: Value | None = None,
    is_causal: bool = False,
) -> Value:
    """The operands and the result have the axes [items, heads, length, size]."""
    items, heads, queries, _ = q.type.shape
    scores = [items, heads, queries, k.type.shape[2]]
    extra = [] if bias is None else [bias]
    if key_count is not None:
        count = arrays.cast(arrays.reshape(key_count, []), "i32")
        extra += [arrays.filled(queries, count, [items]), arrays.broadcast(count, [], [items])]
    masks = ["PADDING"] * (key_count is not None) + ["CAUSAL"] * is_causal
    config = {
        "fmha_scale": scale,
        "mask_type": "_".join(masks) or "NO_MASK",
        "is_flash_attention": True,
        "max_seg_per_batch": 1,
        "intermediate_tensor_shape": {
            "element_type": str(q.type.element_type).upper(),
            "dimensions": scores,
            "layout": {"minor_to_major": [3, 2, 1, 0]},
            "is_dynamic_dimension": [False] * 4,
        },
        "bmm1_dot_dimension_numbers": _product(3),
        "bmm2_dot_dimension_numbers": _product(2),
    }
    workspace = ir.Type.parse("tensor<0xui8>")  # whose size XLA sets
    call = mlir.create(
        "stablehlo.custom_call",
        [q, k, v, *extra],
        [q.type, workspace],
        call_target_name=ir.StringAttr.get(
            f"__cudnn$fmha{'' if bias is None else 'ScaleBias'}Softmax"
        ),
        backend_config=ir.StringAttr.get(json.dumps({"cudnn_fmha_backend_config": config})),
        api_version=mlir.integer(2, 32),
        operand_layouts=mlir.layouts(
            [*map(_order, (q, k, v)), *(range(x.type.rank) for x in extra)]
        ),
        result_layouts=mlir.layouts([BY_TOKEN, [0]]),
    )
    return call.results[0]


def _order(x: Value) -> list[int]:
    """Returns the order in memory that saves a copy. A projection keeps each token together."""
    while op := mlir.producer(x, *arrays.ELEMENTWISE):
        x = op.operands[op.name == "stablehlo.select"]
    return BY_TOKEN if arrays.untransposed(x)[1] == BY_TOKEN else [0, 1, 2, 3]


def _product(contracted: int) -> dict[str, Any]:
    return {
        "lhs_batch_dimensions": [0, 1],
        "rhs_batch_dimensions": [0, 1],
        "lhs_contracting_dimensions": [3],
        "rhs_contracting_dimensions": [contracted],
    }
