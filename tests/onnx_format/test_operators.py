"""Operators and attributes that the onnx package has no cases for, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from support import floats


def f(*shape, seed=0):
    return floats(*shape, seed=seed + sum(shape)) / 2


def q(dtype, *shape, low=0, high=100):
    return np.random.default_rng(sum(shape)).integers(low, high, shape).astype(dtype)


S, Z, SEQUENCE, IMAGE = np.float32(0.03), np.uint8(40), f(2, 5, 16), f(1, 4, 7, 6)
BYTES, MASK = q("u1", 1, 4, 7, 6), np.int32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
HEADS, PAST, TURNS = {"num_heads": 2}, f(2, 2, 3, 8), [f(20, 4), f(20, 4, seed=1)]
LENGTHS, BOTH = np.int32([2, 1, 2, 0, 2]), {"direction": "bidirectional", "hidden_size": 3}
GROUPED = {"num_heads": 4, "kv_num_heads": 2}
NBITS = {"K": 48, "N": 20, "block_size": 16}

# The operator, its number of outputs, its inputs and its attributes.
MICROSOFT = [
    ("Attention", 1, [SEQUENCE, f(16, 48), f(48), MASK], HEADS),
    ("Attention", 1, [SEQUENCE, f(16, 48), f(48), np.int32([3, 5])], HEADS),
    ("Attention", 2, [SEQUENCE, f(16, 48), f(48), None, f(2, 2, 2, 3, 8)], HEADS | {"unidirectional": 1}),
    ("MultiHeadAttention", 1, [SEQUENCE, -SEQUENCE, SEQUENCE, f(48), MASK, f(1, 2, 5, 5)], HEADS),
    ("MultiHeadAttention", 3, [SEQUENCE] * 3 + [None] * 3 + [PAST, -PAST], HEADS),
    ("GroupQueryAttention", 3, [f(2, 1, 32), f(2, 1, 16), f(2, 1, 16), PAST, -PAST, np.int32([3, 3]), np.int32(4)], GROUPED),
    ("GroupQueryAttention", 3, [f(1, 5, 128), None, None, None, None, np.int32([4]), np.int32(5), f(9, 8), -f(9, 8)], GROUPED | {"do_rotary": 1, "local_window_size": 2, "softcap": 3.0}),
    ("RotaryEmbedding", 1, [SEQUENCE, q("i8", 2, 5, high=20), *TURNS], {}),
    ("RotaryEmbedding", 1, [PAST, np.int64([4]), *TURNS], {"interleaved": 1}),
    ("SkipLayerNormalization", 1, [SEQUENCE, SEQUENCE**2, f(16), f(16, seed=1), f(16, seed=2)], {}),
    ("SkipSimplifiedLayerNormalization", 1, [SEQUENCE, SEQUENCE**2, f(16)], {"epsilon": 0.1}),
    ("EmbedLayerNormalization", 2, [q("i4", 2, 5), MASK, f(100, 8), f(9, 8), f(2, 8), f(8), f(8), MASK], {}),
    ("FusedConv", 1, [IMAGE, f(6, 4, 1, 1), f(6), f(1, 6, 7, 6)], {"activation": "Relu"}),
    ("FusedConv", 1, [IMAGE, f(6, 2, 3, 3)], {"group": 2, "activation": "HardSigmoid", "activation_params": [0.3, 0.4]}),
    ("FusedConv", 1, [IMAGE, f(6, 4, 3, 3)], {"activation": "Clip", "activation_params": [0.0, 0.4]}),
    ("FusedGemm", 1, [f(3, 8), f(5, 8), f(5)], {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.3}),
    ("FusedMatMul", 1, [PAST, PAST], {"transB": 1, "alpha": 0.5}),
    ("FusedMatMul", 1, [f(3, 2, 4), f(2, 3, 5)], {"transA": 1, "transBatchA": 1}),
    ("BiasGelu", 1, [SEQUENCE, f(16)], {}),
    ("FastGelu", 1, [SEQUENCE, f(16)], {}),
    ("QuickGelu", 1, [SEQUENCE], {}),
    ("MatMulNBits", 1, [f(5, 48), q("u1", 20, 3, 8, high=256), f(60)], NBITS),
    ("MatMulNBits", 1, [f(5, 40), q("u1", 20, 3, 8, high=256), f(20, 3), q("u1", 20, 2), None, f(20)], NBITS | {"K": 40}),
    ("MatMulNBits", 1, [f(5, 48), q("u1", 20, 3, 16, high=256), f(20, 3)], NBITS | {"bits": 8}),
    ("GatherBlockQuantized", 1, [q("u1", 9, 16, high=256), q("i8", 2, 3, high=9), f(9, 2)], {"block_size": 16}),
    ("DynamicQuantizeMatMul", 1, [SEQUENCE, q("i1", 16, 9, low=-60, high=60), f(9), None, f(9)], {}),
    ("MatMulIntegerToFloat", 1, [q("u1", 5, 16), q("u1", 16, 9), S, f(9), Z, q("u1", 9)], {}),
    ("QAttention", 1, [q("u1", 2, 5, 16), q("u1", 16, 48), f(48), S, S / 9, MASK, Z, Z], HEADS),
    ("QGemm", 1, [q("u1", 5, 16), S, Z, q("u1", 9, 16), S, Z, q("i4", 9)], {"transB": 1}),
    ("QLinearAdd", 1, [BYTES, S, Z, BYTES[:, :1], S * 2, Z, S * 3, Z], {}),
    ("QLinearMul", 1, [BYTES, S, Z, BYTES[:, :1], S * 2, Z, S * 3, Z], {}),
    ("QLinearSigmoid", 1, [BYTES, S, Z, S / 9, Z], {}),
    ("QLinearLeakyRelu", 1, [BYTES, S, Z, S * 0.7, Z], {"alpha": 0.2}),
    ("QLinearConcat", 1, [S, Z, BYTES, S * 0.7, Z, BYTES, S, Z], {"axis": 1}),
    ("QLinearAveragePool", 1, [BYTES, S, Z, S, Z], {"kernel_shape": [3, 3]}),
    ("QLinearGlobalAveragePool", 1, [BYTES, S, Z, S, Z], {"channels_last": 1}),
    ("QLinearSoftmax", 1, [BYTES, S, Z, np.float32(1 / 256), np.uint8(0)], {"opset": 13, "axis": 1}),
]  # fmt: skip
STANDARD = [
    (14, "LSTM", 3, [SEQUENCE, f(2, 12, 16), f(2, 12, 3), f(2, 24), LENGTHS], BOTH | {"clip": 1.0}),
    (14, "GRU", 2, [SEQUENCE, f(2, 9, 16), f(2, 9, 3), f(2, 18), LENGTHS], BOTH | {"linear_before_reset": 1}),
    (14, "RNN", 2, [SEQUENCE, f(2, 3, 16), f(2, 3, 3)], BOTH | {"activations": ["Relu", "Tanh"]}),
    (11, "ConvTranspose", 1, [IMAGE, f(4, 3, 4, 3), f(6)], {"group": 2, "strides": [2, 3], "pads": [1, 0, 1, 2]}),
    (11, "ConvTranspose", 1, [IMAGE, f(4, 16, 2, 2), f(16)], {"strides": [2, 2]}),
    (11, "Conv", 1, [IMAGE, f(4, 1, 2, 3)], {"group": 4, "auto_pad": "SAME_LOWER", "strides": [2, 1]}),
    (11, "ConvInteger", 1, [q("u1", 1, 40, 5, 5), q("u1", 17, 40, 3, 3), Z, Z], {"pads": [1] * 4}),
    (11, "Softmax", 1, [IMAGE], {"axis": 2}),
    (7, "Upsample", 1, [IMAGE], {"scales": [1.0, 1.0, 2.0, 3.0], "mode": "linear"}),
    (10, "Resize", 1, [IMAGE, np.float32([1, 1, 0.6, 1.7])], {}),
    (13, "Resize", 1, [IMAGE, None, None, np.int64([1, 4, 11, 4])], {"mode": "linear", "coordinate_transformation_mode": "align_corners"}),
    (7, "Pad", 1, [IMAGE], {"pads": [0, 0, 1, 2, 0, 0, -1, 0], "value": 2.0}),
    (7, "Slice", 1, [IMAGE], {"starts": [1, -3], "ends": [99, -1], "axes": [1, 3]}),
    (13, "Slice", 1, [IMAGE, *np.int64([[-2], [-(2**63)], [2], [-3]])], {}),
    (7, "Clip", 1, [IMAGE], {"min": -0.1, "max": 0.2}),
    (7, "TopK", 2, [IMAGE], {"k": 2, "axis": 1}),
    (7, "Split", 2, [IMAGE], {"split": [1, 3], "axis": 1}),
    (7, "MaxRoiPool", 1, [IMAGE, np.float32([[0, 1, 0, 9, 8], [0, 3, 3, 4, 4]])], {"pooled_shape": [2, 3], "spatial_scale": 0.5}),
    (16, "RoiAlign", 1, [IMAGE, np.float32([[1, 0, 5, 6], [3, 3, 3.5, 9]]), np.int64([0, 0])], {"output_height": 2}),
    (13, "Div", 1, [q("i8", 9, low=-50), np.int64(-7)], {}),
]  # fmt: skip
CASES = [(21, "com.microsoft", *each) for each in MICROSOFT] + [
    (v, "", *each) for v, *each in STANDARD
]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("with_weights", [False, True])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[2])
def test_an_operator(agrees, tmp_path, case, with_weights):
    opset, domain, name, count, inputs, attributes = case
    helper, outputs = onnx.helper, [f"y{n}" for n in range(count)]
    names = ["" if each is None else f"x{n}" for n, each in enumerate(inputs)]
    arrays = {key: np.asarray(each) for key, each in zip(names, inputs, strict=True) if key}
    feed = {"x0": arrays["x0"]} if with_weights else arrays
    graph = helper.make_graph(
        [helper.make_node(name, names, outputs, domain=domain, **attributes)],
        name,
        [
            helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for key, a in feed.items()
        ],
        list(map(helper.make_empty_tensor_value_info, outputs)),
        [onnx.numpy_helper.from_array(a, key) for key, a in arrays.items() if key not in feed],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), tmp_path / "m.onnx")
    agrees(tmp_path / "m.onnx", feed, tolerance=0.02 if name.startswith("QLinear") else 1e-4)
