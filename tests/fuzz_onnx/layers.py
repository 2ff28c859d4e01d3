"""Generators for the layers of networks, whose weights bring in the passes and the kernels."""

import math

import numpy as np

from fuzz_onnx.graph import need
from fuzz_onnx.tensors import an_axis, as_float, shape_of

WIDTHS = 1, 3, 8, 16, 24, 33, 64


def matmul(g, x):
    need(x.rank and (k := x.shape[-1]))
    n = g.choose(*WIDTHS)
    if x.rank == 2 and g.between(0, 1):
        w, factors = g.weight(n, k, scale=k**-0.5), {"alpha": g.maybe(0.3), "beta": g.maybe(2.0)}
        return g("Gemm", x, w, g.maybe(g.weight(n)), transB=1, **factors)
    if g.between(0, 3) == 0:
        return g("Einsum", x, g.weight(n, k, scale=k**-0.5), equation="...k,nk->...n")
    return g("Add", g("MatMul", x, g.weight(k, n, scale=k**-0.5)), g.weight(n))


def swapped(g, x):
    return g.exact("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


def attention(g, x):
    """As exporters spell it out. The first product contracts the last axis, varying or not."""
    need(x.rank >= 2)
    scores = g("Mul", g("MatMul", x, swapped(g, g("Tanh", x))), g.number(0.125))
    if g.between(0, 1):
        scores = g("Add", scores, g.quarters(a.shape[-1:] for a in scores.arrays))
    return g("MatMul", g("Softmax", scores, axis=x.rank - 1), x)


def fused_attention(g, x):
    need(x.rank == 3 and (size := x.shape[2]) and size % 8 == 0 and all(a.size for a in x.arrays))
    lengths = g.choose([a.shape[1] for a in x.arrays], g.random.integers(1, 12, g.runs))
    k = g.quarters((len(a), n, size) for a, n in zip(x.arrays, lengths, strict=True))
    v, causal = g.exact("Neg", k), g.between(0, 1)

    def mask_for(keys):  # the first key is always seen
        return g.input(np.int32((a[..., 0] > -2) | (np.arange(a.shape[1]) == 0)) for a in keys)

    match g.between(0, 3):
        case 0:
            return g("Attention", x, k, v, q_num_heads=2, kv_num_heads=2, is_causal=causal)
        case 1:
            weights = g.weight(size, 3 * size, scale=size**-0.5), g.weight(3 * size)
            mask = g.maybe(mask_for(x.arrays))
            return g(
                "com.microsoft.Attention", x, *weights, mask, num_heads=2, unidirectional=causal
            )
        case 2:
            others = g.maybe(g.weight(3 * size)), g.maybe(mask_for(k.arrays))
            heads = {"num_heads": 2, "unidirectional": causal}
            return g("com.microsoft.MultiHeadAttention", x, k, v, *others, **heads)
    return _grouped_attention(g, x, size)


def _grouped_attention(g, x, size):
    pasts = [g.between(0, 9) * (len(a) == 1 or a.shape[1] == 1) for a in x.arrays]
    past = g.quarters((len(a), 1, n, size) for a, n in zip(x.arrays, pasts, strict=True))
    totals = [a.shape[1] + n for a, n in zip(x.arrays, pasts, strict=True)]
    last = g.input(np.full(len(a), n - 1, np.int32) for a, n in zip(x.arrays, totals, strict=True))
    turns = [g.weight(64, size // 2, scale=0.5) for _ in range(g.choose(0, 2))]
    y, keys, _ = g(
        "com.microsoft.GroupQueryAttention",
        *(g("Concat", x, g("Tanh", x), axis=2), x, g("Neg", x), past, past),
        *(last, g.input(map(np.int32, totals)), *turns),
        outputs=3,
        num_heads=2,
        kv_num_heads=1,
        do_rotary=int(bool(turns)),
        local_window_size=g.maybe(3),
    )
    return g.choose(y, y, keys)


def softmax(g, x):
    return g(g.choose("Softmax", "Softmax", "LogSoftmax"), x, axis=an_axis(g, x))


def normalization(g, x):
    need(x.rank >= 2)
    channels, last = x.shape[1], x.shape[-1]
    match g.between(0, 7):
        case 0:
            statistics = g.weight(channels), g.weight(channels, low=0.5)
            return g("BatchNormalization", x, g.weight(channels), g.weight(channels), *statistics)
        case 1:
            need(all(each.size for each in x.arrays))  # or ONNX Runtime may crash
            return g("InstanceNormalization", x, g.weight(channels), g.weight(channels))
        case 2:
            return g("LayerNormalization", x, g.weight(last), g.maybe(g.weight(last)))
        case 3:
            return g("RMSNormalization", x, g.weight(last))
        case 4:
            need(x.is_exact)
            return g("LpNormalization", x, axis=an_axis(g, x), p=g.between(1, 2))
        case 5:
            kind = g.choose("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
            return g(f"com.microsoft.{kind}", x, g("Tanh", x), g.weight(last), epsilon=1e-3)
        case 6:
            return g("GroupNormalization", x, g.weight(channels), g.weight(channels), num_groups=2)
    centred = g("Sub", x, g.since(18, "ReduceMean", x, "axes", [x.rank - 1]))
    variance = g.since(18, "ReduceMean", g("Pow", centred, g.number(2)), "axes", [x.rank - 1])
    return g("Div", centred, g("Sqrt", g("Add", variance, g.number(1e-2))))


def geometry(g, x, dilates=True):
    need(x.rank in (3, 4, 5) and all(each.size for each in x.arrays))
    rank, is_plain = x.rank - 2, g.between(0, 2) == 0
    if is_plain:
        return {"kernel_shape": [3] * rank, "pads": [1] * 2 * rank}
    kernel = [g.choose(1, 2, 3, 3, 5) for _ in range(rank)]
    found = {"kernel_shape": kernel, "strides": [g.choose(1, 1, 2, 2, 3, 4) for _ in kernel]}
    if g.between(0, 3) == 0:
        # Where SAME asks for less than no padding, ONNX Runtime departs from the specification.
        found["strides"] = list(map(min, found["strides"], kernel))
        return found | {"auto_pad": g.choose("SAME_UPPER", "SAME_LOWER", "VALID")}
    if dilates and g.between(0, 3) == 0:
        found["dilations"] = [g.between(1, 2) for _ in kernel]
    return found | {"pads": [g.between(0, size - 1) for size in kernel * 2]}


def convolution(g, x):
    how = geometry(g, x)
    need(channels := x.shape[1])
    group = g.choose(1, 1, channels, 2 - channels % 2)
    outputs = group * (g.choose(*WIDTHS[:6]) if group < 3 else g.choose(1, 1, 2))
    scale, kernel = (
        (channels // group * math.prod(how["kernel_shape"])) ** -0.5,
        how["kernel_shape"],
    )
    bias = g.maybe(g.weight(outputs))
    if g.between(0, 2):
        w = g.weight(outputs, channels // group, *kernel, scale=scale)
        return g("Conv", x, w, bias, group=group, **how)
    if "pads" in how and "strides" in how:
        how["output_padding"] = [g.between(0, stride - 1) for stride in how["strides"]]
    w = g.weight(channels, outputs // group, *kernel, scale=scale)
    return g("ConvTranspose", x, w, bias, group=group, **how)


def pool(g, x):
    kind = g.choose("MaxPool", "AveragePool", "LpPool")
    how = geometry(g, x, dilates=kind == "MaxPool")
    if g.between(0, 3) == 0:
        return g(g.choose("GlobalAveragePool", "GlobalMaxPool"), x)
    if "auto_pad" not in how and g.opset >= 18:
        how["ceil_mode"] = g.between(0, 1)
    if kind == "MaxPool" and x.is_exact and g.between(0, 3) == 0:
        return as_float(g, g.exact(kind, x, outputs=2, **how)[1])
    if kind == "AveragePool":
        how["count_include_pad"] = g.between(0, 1)
    return g(kind, x, is_exact=kind == "MaxPool", **how)


def resize(g, x):
    need(x.rank in (3, 4) and all(each.size for each in x.arrays))
    mode = g.choose("nearest", "nearest", "linear", "cubic")
    scales = np.float32([1, 1, *(g.choose(2, 2, 3, 0.5, 1.5, 0.7) for _ in x.shape[2:])])
    # ONNX Runtime ignores a scale that leaves the size as it is.
    sizes = [np.array(each.shape[2:]) for each in x.arrays]
    need(all((np.floor(each * scales[2:]) != each).all() for each in sizes))
    how = {"mode": mode, "is_exact": mode == "nearest"}
    if g.opset < 9:
        return g("Upsample", x, scales=scales.tolist(), **how)
    if g.opset < 11:
        return g("Upsample" if g.opset < 10 else "Resize", x, scales, **how)
    how["nearest_mode"] = g.choose("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    how["coordinate_transformation_mode"] = g.choose(
        "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"
    )
    nothing = np.float32([])
    if g.between(0, 1):
        return g("Resize", x, nothing, scales, **how)
    more = np.int64([0, 0, *(g.between(1, 9) for _ in x.shape[2:])])
    return g("Resize", x, nothing, nothing, g.exact("Add", shape_of(g, x), more), **how)


def pixel_shuffle(g, x):
    return g.exact(g.choose("DepthToSpace", "SpaceToDepth"), x, blocksize=2)


def recurrence(g, x):
    need(x.rank == 3 and all(each.size for each in x.arrays))
    kind, gates = g.choose(("LSTM", 4), ("GRU", 3), ("RNN", 1))
    direction, size = g.choose("forward", "reverse", "bidirectional"), g.choose(3, 16)
    ways = 1 + (direction == "bidirectional")
    weights = [g.weight(ways, gates * size, n, scale=0.2) for n in (x.shape[2], size)]
    lengths = g.input(g.random.integers(0, len(a) + 1, a.shape[1], np.int32) for a in x.arrays)
    first = g.quarters((ways, each.shape[1], size) for each in x.arrays)
    others = g.maybe(g.weight(ways, 2 * gates * size)), g.maybe(lengths), g.maybe(first)
    how = {"linear_before_reset": g.between(0, 1)} if kind == "GRU" else {}
    how |= {"hidden_size": size, "direction": direction, "clip": g.maybe(1.5)}
    return g.choose(*g(kind, x, *weights, *others, outputs=2 + (kind == "LSTM"), **how))


def embedding(g, x):
    need(x.rank < 4)
    ids = g.input(g.random.integers(0, 50, each.shape[:-1]) for each in x.arrays)
    return g("Add", x, g("Gather", g.weight(50, x.shape[-1] if x.rank else 1), ids))


def quantized(g, x):
    """Quantises only what is exact, because a difference in rounding would be a whole step."""
    need(x.is_exact and x.rank and all(each.size for each in x.arrays))
    scale, zero = g.number(g.choose(0.1, 0.03, 0.5)), np.uint8(g.choose(0, 100, 128))
    if g.between(0, 1):
        q, scale, zero = g.exact("DynamicQuantizeLinear", x, outputs=3)
    else:
        q = g.exact("QuantizeLinear", x, scale, zero)
    # Without VNNI, ONNX Runtime's sums of two products saturate unless the weights have 7 bits.
    n, limits = g.choose(*WIDTHS), {"low": -63, "high": 64}
    match g.between(0, 3):
        case 0:
            return g("DequantizeLinear", q, scale, zero)
        case 1:
            w = g.integers("i1", x.shape[-1], n, **limits)
            sums = g.exact("MatMulInteger", q, w, zero, g.maybe(np.int8(3)))
        case 2:
            how = geometry(g, x)
            w = g.integers("u1", n, x.shape[1], *how["kernel_shape"], high=256)
            sums = g.exact("ConvInteger", q, w, zero, np.uint8(120), **how)
        case _:
            how = geometry(g, x)
            w = g.integers("i1", n, x.shape[1], *how["kernel_shape"], **limits)
            operands = q, scale, zero, w, np.float32(2**-7), np.int8(0), scale, zero
            sums = g.exact("QLinearConv", *operands, g.maybe(g.integers("i4", n)), **how)
    return sums


def quantized_weights(g, x):
    need(x.rank and (k := x.shape[-1]))
    n = g.choose(*WIDTHS)
    if g.between(0, 1):
        scales = g.weight(n, scale=1e-3, low=1e-3)
        w = g("DequantizeLinear", g.integers("i1", k, n, low=-127, high=128), scales, axis=1)
        return g("MatMul", x, w)
    blocks = -(-k // 16)
    stored = g.integers("u1", n, blocks, 8, high=256), g.weight(n, blocks, scale=0.03)
    zeros = g.maybe(g.integers("u1", n, -(-blocks // 2), high=256))
    return g("com.microsoft.MatMulNBits", x, *stored, zeros, K=k, N=n, block_size=16)


GENERATORS = [
    *(matmul, matmul, attention, fused_attention, fused_attention, softmax, normalization),
    *(normalization, convolution, convolution, convolution, pool, pool, resize, resize),
    *(pixel_shuffle, recurrence, embedding, quantized, quantized, quantized_weights),
]
