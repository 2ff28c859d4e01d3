"""Single operators in the forms and at the large sizes that real models have."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

I64, F32 = np.int64, np.float32
OPSETS = {"": 21, "ai.onnx.ml": 3, "com.microsoft": 1}

random = np.random.default_rng(0)


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto  # of one node
    feed: dict[str, np.ndarray]


class Fed(NamedTuple):
    """An input that each call gives. The others are stored in the file."""

    array: np.ndarray


def normal(*shape, dtype=F32):
    return random.standard_normal(shape).astype(dtype)


def x(*shape, dtype=F32):
    return Fed(normal(*shape, dtype=dtype))


def shares(*shape):
    return Fed(random.random(shape, F32))


def below(limit, *shape, dtype=I64):
    return Fed(random.integers(0, limit, shape).astype(dtype))


def single(name, node, inputs, opsets):
    """`inputs` has a value for each of the node's inputs, or None."""
    named = dict(zip(node.input, inputs, strict=True))
    feed = {key: each.array for key, each in named.items() if isinstance(each, Fed)}
    declared = [
        helper.make_tensor_value_info(
            key,
            helper.np_dtype_to_tensor_dtype(each.dtype),
            [f"{key}{n}" for n in range(each.ndim)],
        )
        for key, each in feed.items()
    ]
    stored = [
        numpy_helper.from_array(np.asarray(each), key)
        for key, each in named.items()
        if key and key not in feed
    ]
    outputs = [helper.make_empty_tensor_value_info(each) for each in node.output if each]
    graph = helper.make_graph([node], "case", declared, outputs, stored)
    return Case(name, helper.make_model(graph, ir_version=10, opset_imports=opsets), feed)


def case(name, *inputs, outputs=1, domain="", **attributes):
    """The first word of `name` is the operator."""
    names = [f"x{at}" * (each is not None) for at, each in enumerate(inputs)]
    results = [f"y{at}" for at in range(outputs)]
    node = helper.make_node(name.split()[0], names, results, domain=domain, **attributes)
    return single(name, node, inputs, [helper.make_opsetid(*each) for each in OPSETS.items()])


def elementwise() -> Iterator[Case]:
    tokens, picture = (8, 128, 768), (1, 64, 112, 112)
    smooth = "Sigmoid", "Tanh", "Erf", "Exp", "Gelu", "Softplus", "Elu", "Sin", "Mish"
    for name in ("Relu", "HardSwish", "Floor", *smooth):
        yield case(name, x(*tokens))
    for name in ("Log", "Sqrt", "Reciprocal"):
        yield case(name, shares(*tokens))
    yield case("Pow of a fraction", shares(*tokens), F32(0.3))
    yield case("Add of two arrays", x(*tokens), x(*tokens))
    yield case("Add of int64", below(99, *tokens), below(99, *tokens))
    yield case("Add of float16", x(*tokens, dtype="f2"), x(*tokens, dtype="f2"))
    yield case("Mul by channels", x(*picture), normal(64, 1, 1))
    yield case("Div by rows", x(*tokens), x(8, 128, 1))
    yield case("PRelu", x(*picture), normal(64, 1, 1))
    yield case("Clip", x(*picture), F32(0), F32(6))
    yield case("Greater", x(*tokens), F32(0))
    yield case("Where of a mask", below(2, 8, 1, 128, 128, dtype=bool), x(8, 12, 128, 128), F32(-9))
    yield case("Cast to float16", x(*tokens), to=10)
    yield case("Cast from float16", x(*tokens, dtype="f2"), to=1)
    yield case("Cast to int64", x(*tokens), to=7)
    yield case("Cast from bytes", below(256, 1, 3, 640, 640, dtype="u1"), to=1)
    yield case("QuantizeLinear", x(*picture), F32(0.02), np.uint8(128))
    yield case("DequantizeLinear", below(256, *picture, dtype="u1"), F32(0.02), np.uint8(128))
    yield case("DynamicQuantizeLinear", x(*tokens), outputs=3)


def moves() -> Iterator[Case]:
    tokens, picture = (8, 128, 768), (1, 64, 112, 112)
    yield case("Gather of embeddings", normal(30000, 384), below(30000, 8, 128))
    yield case("Gather of rows", x(5000, 256), below(5000, 2000))
    yield case("Gather of columns", x(256, 5000), below(5000, 2000), axis=1)
    yield case("GatherElements", x(256, 2000), below(2000, 256, 1000), axis=1)
    yield case("GatherND", x(200, 200, 16), below(200, 20000, 2))
    rows = Fed(random.permutation(5000)[:2000, None])
    yield case("ScatterND", x(5000, 128), rows, x(2000, 128))
    places = below(1000, 4000, 64)
    yield case("ScatterElements that adds", x(1000, 64), places, x(4000, 64), reduction="add")
    yield case("Transpose of heads", x(8, 128, 12, 64), perm=[0, 2, 1, 3])
    yield case("Transpose to channels last", x(*picture), perm=[0, 2, 3, 1])
    yield case("Transpose of a photo", x(1, 640, 640, 3), perm=[0, 3, 1, 2])
    yield case("Transpose of a matrix", x(1024, 1024))
    yield case("Pad with zeros", x(*picture), I64([0, 0, 1, 1] * 2))
    yield case("Pad by reflection", x(*picture), I64([0, 0, 3, 3] * 2), mode="reflect")
    yield case("Concat", x(*picture), x(*picture), axis=1)
    yield case("Split", x(8, 128, 2304), outputs=3, axis=2, num_outputs=3)
    yield case(
        "Slice with steps", x(*picture), I64([0, 0]), I64([999] * 2), I64([2, 3]), I64([2, 2])
    )
    yield case("Reshape", x(*tokens), I64([8, 128, 12, 64]))
    yield case("Expand", x(8, 1, 1, 128), I64([8, 12, 128, 128]))
    yield case("Tile", x(1, 128, 768), I64([8, 1, 1]))
    yield case("DepthToSpace", x(*picture), blocksize=2, mode="CRD")
    yield case("Trilu", x(4, 512, 512))
    yield case("OneHot", below(1000, 512), I64(1000), F32([0, 1]))
    for mode in ("nearest", "linear", "cubic"):
        yield case(f"Resize by {mode}", x(1, 64, 56, 56), None, F32([1, 1, 2, 2]), mode=mode)
    grid = Fed(random.uniform(-1.1, 1.1, (1, 112, 112, 2)).astype(F32))
    yield case("GridSample", x(1, 32, 112, 112), grid)
    corners = np.sort(random.uniform(0, 50, (200, 2, 2)), 1).reshape(-1, 4).astype(F32)
    how = {"output_height": 7, "output_width": 7, "sampling_ratio": 2}
    yield case("RoiAlign", x(1, 256, 50, 50), Fed(corners), below(1, 200), **how)


def reductions() -> Iterator[Case]:
    tokens, picture, logits = (8, 128, 768), (1, 64, 112, 112), (32, 32000)
    for name in ("ReduceMean", "ReduceMax", "ReduceL2", "ReduceLogSumExp"):
        yield case(f"{name} of rows", x(*tokens), I64([-1]))
    yield case("ReduceSum of columns", x(*tokens), I64([1]))
    yield case("ReduceSum of all", shares(*tokens))
    yield case("Softmax of rows", x(8, 12, 128, 128))
    yield case("Softmax of channels", x(1, 21, 256, 256), axis=1)
    yield case("LogSoftmax", x(*logits))
    yield case("ArgMax of rows", x(*logits), axis=1)
    yield case("ArgMax of channels", x(1, 21, 256, 256), axis=1)
    yield case("CumSum of rows", x(*logits), I64(1))
    yield case("CumSum of columns", x(*tokens), I64(1))
    yield case("CumSum of a mask", below(2, 64, 512), I64(1))
    yield case("TopK of logits", x(*logits), I64([50]), outputs=2)
    yield case("TopK of boxes", x(1, 200000), I64([1000]), outputs=2)
    yield case("TopK of float64", x(64, 5000, dtype="f8"), I64([5]), outputs=2)
    yield case("NonZero", Fed(random.random((512, 512)) < 0.1))
    yield case("Compress", x(20000, 16), below(2, 20000, dtype=bool), axis=0)
    yield case("Unique", below(5000, 100000), outputs=4)
    starts = random.uniform(0, 600, (1, 8400, 2))
    boxes = Fed(
        np.concatenate([starts, starts + random.uniform(20, 150, starts.shape)], 2, dtype=F32)
    )
    limits = I64([100]), F32([0.5]), F32([0.99])
    yield case("NonMaxSuppression of 80 classes", boxes, shares(1, 80, 8400), *limits)
    yield case("NonMaxSuppression of one class", boxes, shares(1, 1, 8400), I64([1000]), F32([0.5]))
    yield case("LayerNormalization", x(*tokens), normal(768), normal(768))
    yield case("InstanceNormalization", x(*picture), normal(64), normal(64))
    yield case("GroupNormalization", x(*picture), normal(64), normal(64), num_groups=32)
    yield case("BatchNormalization", x(*picture), *normal(3, 64), abs(normal(64)))
    yield case("LpNormalization", x(*tokens))
    yield case("LRN", x(1, 96, 55, 55), size=5)
    yield case("GlobalAveragePool", x(8, 512, 14, 14))
    yield case("MaxPool", x(*picture), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    yield case("AveragePool", x(*picture), kernel_shape=[2, 2], strides=[2, 2])


def products() -> Iterator[Case]:
    yield case("MatMul by weights", x(128, 768), normal(768, 3072))
    yield case("MatMul of heads", x(8, 12, 128, 64), x(8, 12, 64, 128))
    yield case("MatMul of float64", x(256, 512, dtype="f8"), normal(512, 512, dtype="f8"))
    yield case("Gemm of one row", x(1, 2048), normal(1000, 2048), normal(1000), transB=1)
    yield case("Einsum", x(8, 128, 12, 64), x(8, 128, 12, 64), equation="bqhd,bkhd->bhqk")
    weights = random.integers(-64, 64, (768, 768), np.int8)
    yield case("MatMulInteger", below(256, 128, 768, dtype="u1"), weights, np.uint8(3))
    yield case("Conv of 3 by 3", x(1, 64, 56, 56), normal(64, 64, 3, 3), pads=[1] * 4)
    yield case("Conv of 1 by 1", x(1, 256, 56, 56), normal(64, 256, 1, 1))
    yield case("Conv of a photo", x(1, 3, 224, 224), normal(64, 3, 7, 7), strides=[2, 2])
    yield case("Conv by depth", x(1, 144, 56, 56), normal(144, 1, 3, 3), group=144, pads=[1] * 4)
    yield case("Conv of sound", x(1, 128, 4000), normal(128, 128, 7), dilations=[3], pads=[9, 9])
    yield case("Conv of sound by depth", x(1, 256, 2000), normal(256, 1, 31), group=256)
    yield case("Conv of a volume", x(1, 16, 16, 32, 32), normal(32, 16, 3, 3, 3), pads=[1] * 6)
    yield case("ConvTranspose", x(1, 64, 56, 56), normal(64, 32, 4, 4), strides=[2, 2])
    for group, w in ((1, (64, 64, 3, 3)), (64, (64, 1, 3, 3))):
        image = below(256, 1, 64, 56, 56, dtype="u1"), F32(0.02), np.uint8(120)
        taps = random.integers(-64, 64, w, np.int8), F32(0.01), np.int8(0)
        result = F32(0.5), np.uint8(128)
        yield case(
            f"QLinearConv in {group} groups", *image, *taps, *result, group=group, pads=[1] * 4
        )
    for name, gates in (("LSTM", 4), ("GRU", 3), ("RNN", 1)):
        for batch, size in ((1, 64), (16, 256)):
            stored = (normal(1, gates * size, size) / size for _ in "wr")
            inputs = x(100, batch, size), *stored, normal(1, 2 * gates * size)
            yield case(f"{name} of {size} units", *inputs, hidden_size=size)
    yield case("STFT", x(1, 48000, 1), I64(160), np.hanning(400).astype(F32))


def forest(trees, depth, classes):
    each = 2 ** (depth + 1) - 1
    at, tree = np.tile(np.arange(each), trees), np.repeat(np.arange(trees), each)
    is_leaf = at >= each // 2
    lists = {"nodes_treeids": tree, "nodes_nodeids": at, "nodes_values": normal(len(at))}
    lists["nodes_featureids"] = below(20, len(at)).array
    lists["nodes_modes"] = np.where(is_leaf, "LEAF", "BRANCH_LEQ")
    lists["nodes_truenodeids"], lists["nodes_falsenodeids"] = ~is_leaf * (2 * at + [[1], [2]])
    lists |= {"class_treeids": tree[is_leaf], "class_nodeids": at[is_leaf]}
    lists |= {"class_ids": tree[is_leaf] % classes, "class_weights": normal(is_leaf.sum())}
    lists["classlabels_int64s"] = np.arange(classes)
    return {name: values.tolist() for name, values in lists.items()}


def classical() -> Iterator[Case]:
    ml, keys = {"domain": "ai.onnx.ml"}, random.permutation(150000)[:50000].tolist()
    yield case("LabelEncoder", below(150000, 500), keys_int64s=keys, values_int64s=keys, **ml)
    yield case("OneHotEncoder", below(500, 1000), cats_int64s=list(range(500)), **ml)
    for rows, trees, depth, classes in ((1, 100, 8, 3), (2000, 100, 8, 3), (200, 1000, 4, 100)):
        name = f"TreeEnsembleClassifier of {classes} classes on {rows} rows"
        yield case(name, x(rows, 20), outputs=2, **forest(trees, depth, classes), **ml)
    linear = {"coefficients": normal(1000).tolist(), "intercepts": [0.0] * 10}
    yield case(
        "LinearClassifier", x(1000, 100), outputs=2, classlabels_ints=range(10), **linear, **ml
    )
    machine = {"support_vectors": normal(10000).tolist(), "coefficients": normal(500).tolist()}
    machine |= {"n_supports": 500, "rho": [0.0], "kernel_params": [0.05, 0.0, 3.0]}
    yield case("SVMRegressor", x(200, 20), kernel_type="RBF", **machine, **ml)


def written() -> Iterator[Case]:
    for family in (elementwise, moves, reductions, products, classical):
        yield from family()
