"""Convolutions that passes rewrite for the kernels, from ONNX and beside ONNX Runtime."""

import numpy as np
import pytest
from oracles import onnx_runtime
from support import floats

from pjrtctx import CompileOptions

CASES = [
    (
        "ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1], output_padding = [1, 1]>",
        (16, 24, 3, 3),
    ),
    ("ConvTranspose<strides = [3, 4], pads = [0, 1, 2, 0]>", (16, 24, 5, 2)),
    ("ConvTranspose<strides = [5], pads = [2, 3], group = 16>", (16, 1, 33)),
    ("ConvTranspose<strides = [2, 3], group = 16>", (16, 2, 4, 4)),
    ("ConvTranspose<strides = [2, 2], group = 2>", (16, 8, 3, 4)),
    ("ConvTranspose<strides = [2, 1, 2], pads = [1, 0, 0, 1, 1, 0]>", (16, 8, 3, 2, 2)),
    ("Conv<pads = [1, 2, 0, 1], group = 16>", (48, 1, 3, 3)),
    (
        "Conv<pads = [2, 1, 0, 1, 0, 1], strides = [2, 1, 2], dilations = [2, 1, 1]>",
        (24, 16, 3, 2, 3),
    ),
    ("Conv<pads = [1, 1, 1, 1, 1, 1], group = 16>", (32, 1, 3, 3, 3)),
    ("ConvInteger<pads = [2, 2, 2, 2], group = 2>", (12, 8, 7, 5)),
    ("ConvInteger<strides = [2]>", (24, 16, 3)),
]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("node", "shape"), CASES)
def test_it_reaches_a_kernel(cpu, written, tmp_path, node, shape):
    def values(*shape):
        return (
            floats(*shape) if kind == "float" else (floats(*shape) * 999).astype("i4").astype("u1")
        )

    kind, result = ("uint8", "int32") if "Integer" in node else ("float", "float")
    axes, zeros = "hwd"[: len(shape) - 2], ", z, z" * (kind == "uint8")
    text = f"g ({kind}[n, 16, {', '.join(axes)}] x) => ({result}[] y) {{ y = {node}(x, k{zeros}) }}"
    path = written(text, k=values(*shape), z=np.uint8(99))
    model = cpu.load(path, options=CompileOptions(dump_to=tmp_path / "dump"))
    feeds = [
        {"x": values(n, 16, *sizes[: len(axes)])} for n, *sizes in ((1, 9, 6, 5), (3, 7, 11, 6))
    ]
    for feed, (wanted,) in zip(feeds, onnx_runtime(path, feeds), strict=True):
        np.testing.assert_allclose(model.run(**feed), wanted, atol=2e-4, strict=True)
    (final, *_) = sorted((tmp_path / "dump").rglob("*-final.mlir"))
    assert "stablehlo.convolution" not in final.read_text()
