"""Makes the random program for a seed. Each function here extends a program by one operation."""

import math
import random
from contextlib import suppress
from functools import partial, reduce

import numpy as np

from fuzz import reference
from fuzz.graph import (
    MAX_ELEMENTS,
    Node,
    Unsuitable,
    evaluate,
    exact_sum,
    in_order,
    is_float,
    narrowed,
    operation,
    require,
    tensor,
    widened,
)

DTYPES = [
    *["float32"] * 10,
    *["int32"] * 3,
    *("float64", "bfloat16", "bfloat16", "float16", "int8", "uint8", "int16", "int64", "uint32"),
]
SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 13]
MATRIX_SIZES = [1, 3, 15, 16, 17, 31, 32, 33, 40, 64, 67, 96, 130]  # around the kernels' tiles
COMBINERS = {"add": np.add, "maximum": np.maximum, "minimum": np.minimum}


class Builder(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.binds_weights = seed % 2 == 1
        self.has_specials = self.random() < 0.06  # infinities and NaNs
        self.roles = ["argument", "constant", *["weight"] * 3 * self.binds_weights]
        self.nodes, self.depth = [], 0

    def leaf(self, shape, dtype, low=-3, high=3, role=None):
        require(math.prod(shape) <= MAX_ELEMENTS)
        draw = np.random.default_rng(self.getrandbits(32))
        low = max(low, 0) if np.dtype(dtype).kind == "u" else low
        value = np.array(draw.integers(low, high + 1, shape), np.float64)
        if self.random() < 0.08 and value.size:
            value[...] = value.flat[0]  # compilers have special rules for these
        if self.has_specials and is_float(dtype) and value.size and self.random() < 0.5:
            value.flat[self.randrange(value.size)] = self.choice([np.inf, -np.inf, np.nan])
        return Node(value.astype(dtype), role or self.choice(self.roles))

    def like(self, shape, dtype, **limits):
        """An earlier value of this type, a broadcast, or a new leaf."""
        fitting = [n for n in self.nodes if (n.shape, n.dtype) == (tuple(shape), dtype)]
        if fitting and self.random() < 0.4:
            return self.choice(fitting)
        if shape and self.random() < 0.4:
            axes = self.choice([[], [len(shape) - 1], self.axes(len(shape))])
            return spread(self.leaf([shape[a] for a in axes], dtype, **limits), axes, shape)
        return self.leaf(shape, dtype, **limits)

    def index(self, size, dtype):
        counters = [n for n in self.nodes if (n.shape, n.dtype) == ((), dtype)]
        if counters and self.random() < 0.6:
            return self.choice(counters)
        return self.leaf((), dtype, -2, size + 1)

    def axes(self, rank):
        return [axis for axis in range(rank) if self.random() < 0.5]

    def order(self, rank):
        return self.sample(range(rank), rank) if self.random() < 0.6 else list(range(rank))

    def each(self, count, *choices):
        return [self.choice(choices) for _ in range(count)]

    def extend(self, count):
        for _ in range(count):
            x = self.nodes[-1] if self.random() < 0.8 else self.choice(self.nodes)
            with suppress(Unsuitable):
                result = self.choice(OPERATIONS)(self, x)
                require(result.value.size or self.random() < 0.2)
                self.nodes.append(result)


def program(seed):
    """The results of the program for `seed`. Odd seeds bind some arguments as weights."""
    b = Builder(seed)
    shape = b.each(b.choice([1, 2, 2, 2, 3, 3, 4]), *SIZES)
    if b.random() < 0.3:
        shape[-1] = b.choice(MATRIX_SIZES[:8] if len(shape) > 2 else MATRIX_SIZES)
    shape[0] = min(shape[0], 3) if math.prod(shape) > MAX_ELEMENTS else shape[0]
    role = "argument" if b.random() < 0.7 else None
    b.nodes.append(b.leaf(shape, np.dtype(b.choice(DTYPES)), role=role))
    with np.errstate(all="ignore"):
        b.extend(b.randint(2, 10))
    results = [b.nodes[-1], *b.sample(b.nodes, b.choice([0, 0, 1]))]
    if b.binds_weights and not any(node.role == "weight" for node in in_order(results)):
        last = results[0]
        results[0] = combined("maximum", last, b.leaf(last.shape, last.dtype, role="weight"))
    return results


def array(values):
    return f"array<i64: {', '.join(map(str, values))}>" if len(values) else "array<i64>"


def pairs(values):
    return f"dense<{[list(pair) for pair in values] or ''}> : tensor<{len(values)}x2xi64>"


def spread(x, axes, shape):
    def compute(value):
        placed = [value.shape[axes.index(a)] if a in axes else 1 for a in range(len(shape))]
        return np.broadcast_to(value.reshape(placed), shape).copy()

    return operation("broadcast_in_dim", [x], compute, f"broadcast_dimensions = {array(axes)}")


def permuted(x, order):
    if list(order) == sorted(order):
        return x
    return operation(
        "transpose", [x], lambda v: v.transpose(order), f"permutation = {array(order)}"
    )


def reshaped(x, shape):
    return operation("reshape", [x], lambda value: value.reshape(shape))


def combined(name, x, y):
    function = getattr(np, name)
    if name in ("add", "subtract"):  # compilers reassociate these
        exact_sum(np.add, x.dtype, x.value, y.value)
    return operation(name, [x, y], lambda *v: narrowed(function(*map(widened, v)), x.dtype))


def converted(x, dtype):
    def compute(value):
        wide = widened(value)
        if is_float(x.dtype) and not is_float(dtype):
            require(np.isfinite(wide).all() and (abs(wide) < 127).all())
            require(np.dtype(dtype).kind != "u" or (wide >= 0).all())
        return narrowed(wide, dtype)

    return operation("convert", [x], compute)


def compared(direction, x, y):
    names = {"LT": "less", "LE": "less_equal", "GT": "greater", "GE": "greater_equal"}
    function = getattr(np, {"EQ": "equal", "NE": "not_equal", **names}[direction])
    how = f"comparison_direction = #stablehlo<comparison_direction {direction}>"
    return operation("compare", [x, y], function, how)


def padded(x, fill, low, high, interior):
    attributes = (
        f"edge_padding_low = {array(low)}, edge_padding_high = {array(high)}, "
        f"interior_padding = {array(interior)}"
    )
    return operation(
        "pad", [x, fill], lambda *v: reference.pad(*v, low, high, interior), attributes
    )


def window_of(x, starts, sizes):
    def compute(value, *at):
        return value[reference.clamped_window(x.shape, at, sizes)]

    return operation("dynamic_slice", [x, *starts], compute, f"slice_sizes = {array(sizes)}")


def constant(number, dtype):
    return Node(np.array(number, np.float64).astype(dtype), "constant")


def identity_of(combiner, dtype):
    if combiner == "add":
        return constant(0, dtype)
    if is_float(dtype):
        return constant(np.inf if combiner == "minimum" else -np.inf, dtype)
    limits = np.iinfo(dtype)
    return Node(np.array(limits.max if combiner == "minimum" else limits.min, dtype), "constant")


def binary(b, x):
    name = b.choice(["add", "add", "subtract", "multiply", "multiply", "maximum", "minimum"])
    return combined(name, *b.sample([x, b.like(x.shape, x.dtype)], 2))


def unary(b, x):
    name, function = b.choice([("negate", np.negative), ("abs", np.abs), ("sign", np.sign)])
    require(x.dtype.kind != "u")
    return operation(name, [x], lambda value: narrowed(function(widened(value)), x.dtype))


def divide(b, x):
    axes = b.choice([[], b.axes(len(x.shape))])
    divisor = b.leaf([x.shape[axis] for axis in axes], np.int32, 0, 2)
    choices = [1, 2, -4] if is_float(x.dtype) else [2, 3, 8 if x.dtype.kind == "u" else -4]
    divisor.value = np.array(np.array(choices)[divisor.value], x.dtype)
    name = b.choice(["divide", "divide", "remainder"])

    def compute(*operands):
        top, bottom = map(widened, operands)
        rest = np.fmod(top, bottom)
        quotient = top / bottom if is_float(x.dtype) else (top - rest) // bottom
        return narrowed(quotient if name == "divide" else rest, x.dtype)

    return operation(name, [x, spread(divisor, axes, x.shape)], compute)


def epilogue(b, x):
    """What follows a layer: a bias, a normalisation, a residual and a ReLU."""
    axes = [b.choice([len(x.shape) - 1, 1])] if len(x.shape) > 1 else []
    for name in b.sample(["add", "subtract", "multiply", "add"], b.randint(1, 3)):
        x = combined(name, x, spread(b.leaf([x.shape[a] for a in axes], x.dtype), axes, x.shape))
    if b.random() < 0.4:
        x = combined("add", x, b.like(x.shape, x.dtype))
    return combined("maximum", x, spread(constant(0, x.dtype), [], x.shape))


def select(b, x):
    direction = b.choice(["LT", "LE", "GT", "GE", "EQ", "NE"])
    condition = compared(direction, x, b.like(x.shape, x.dtype))
    return operation("select", [condition, *b.sample([x, b.like(x.shape, x.dtype)], 2)], np.where)


def clamp(b, x):
    low, high = (b.like(b.choice([(), x.shape]), x.dtype) for _ in range(2))
    return operation("clamp", [low, x, high], lambda lo, v, hi: np.minimum(np.maximum(v, lo), hi))


def convert(b, x):
    return converted(x, np.dtype(b.choice(DTYPES)))


def bitcast(b, x):
    """To narrower integers, low bits first, and on to int32."""
    require(x.dtype.kind in "iu")
    bits = b.choice([each for each in (4, 8, 16) if each < 8 * x.dtype.itemsize])
    dtype, shifts = (
        np.dtype(f"{b.choice(['u', ''])}int{bits}"),
        range(0, 8 * x.dtype.itemsize, bits),
    )
    parts = operation(
        "bitcast_convert",
        [x],
        lambda v: np.stack([widened(v) >> n for n in shifts], -1).astype(dtype),
    )
    return converted(parts, np.int32)


def iota(b, x):
    require(x.shape)
    axis = b.randrange(len(x.shape))
    counted = np.indices(x.shape)[axis].astype(x.dtype)
    require(x.shape[axis] < 127)
    return combined("add", x, operation("iota", [], lambda: counted, f"iota_dimension = {axis}"))


def transpose(b, x):
    return permuted(x, b.sample(range(len(x.shape)), len(x.shape)))


def reshape(b, x):
    shape, at = list(x.shape), b.randint(0, len(x.shape))
    if b.random() < 0.4 or at == len(shape):
        shape.insert(at, 1)
    elif b.random() < 0.6:
        shape[at : at + 2] = [math.prod(shape[at : at + 2])]
    else:
        factor = b.choice([n for n in (1, 2, 3, 4) if shape[at] % n == 0])
        shape[at : at + 1] = b.sample([factor, shape[at] // factor], 2)
    return reshaped(x, shape)


def broadcast(b, x):
    shape = [b.choice([1, 3]) if size == 1 else size for size in x.shape]
    shape.insert(at := b.randint(0, len(shape)), b.choice([1, 2, 3]))
    return spread(x, [axis for axis in range(len(shape)) if axis != at], shape)


def reverse(b, x):
    axes = b.axes(len(x.shape))
    return operation("reverse", [x], lambda v: np.flip(v, axes), f"dimensions = {array(axes)}")


def slice_(b, x):
    starts = [b.choice([0, b.randint(0, size // 2)]) for size in x.shape]
    ends = [b.choice([size, b.randint(size - size // 2, size)]) for size in x.shape]
    strides = b.each(len(x.shape), 1, 1, 1, 2, 3)
    attributes = (
        f"start_indices = {array(starts)}, limit_indices = {array(ends)}, "
        f"strides = {array(strides)}"
    )
    return operation(
        "slice", [x], lambda v: v[tuple(map(slice, starts, ends, strides))], attributes
    )


def pad(b, x):
    fill = constant(0, x.dtype) if b.random() < 0.6 else b.leaf((), x.dtype)
    low, high = (b.each(len(x.shape), 0, 0, 0, 1, 2, -1, -2) for _ in range(2))
    return padded(x, fill, low, high, b.each(len(x.shape), 0, 0, 0, 0, 1, 2))


def concatenate(b, x):
    require(x.shape)
    axis = b.randrange(len(x.shape))
    shapes = [(*x.shape[:axis], b.choice([1, 2, x.shape[axis]]), *x.shape[axis + 1 :])]
    parts = [x, *(b.like(shape, x.dtype) for shape in shapes * b.randint(1, 2))]
    b.shuffle(parts)
    return operation(
        "concatenate", parts, lambda *v: np.concatenate(v, axis), f"dimension = {axis}"
    )


def _starts(b, x):
    require(x.shape and x.value.size)
    dtype = np.dtype(b.choice(["int32", "int32", "int32", "int64", "uint8"]))
    return [b.choice([constant(0, dtype), b.index(size, dtype)]) for size in x.shape]


def dynamic_slice(b, x):
    starts = _starts(b, x)
    return window_of(x, starts, [b.choice([size, b.randint(1, size)]) for size in x.shape])


def dynamic_update_slice(b, x):
    starts = _starts(b, x)
    sizes = [b.choice([size, b.randint(1, size)]) for size in x.shape]
    update = b.choice([slice_, dynamic_slice, lambda *_: b.like(sizes, x.dtype)])(b, x)
    return operation(
        "dynamic_update_slice", [x, update, *starts], lambda v, u, *at: reference.updated(v, u, at)
    )


def _reduction(b, x, function):
    combiner = b.choice(["add", *COMBINERS])
    start = identity_of(combiner, x.dtype)

    def compute(value, first):
        if combiner == "add":
            return exact_sum(lambda wide: function(np.add, wide, 0), x.dtype, value)
        return narrowed(function(COMBINERS[combiner], widened(value), widened(first)), x.dtype)

    return {"operands": [x, start], "compute": compute, "region": combiner}


def reduce_(b, x):
    axes = tuple(b.axes(len(x.shape)))
    parts = _reduction(b, x, lambda combine, v, first: combine.reduce(v, axes, initial=first))
    return operation("reduce", **parts, attributes=f"dimensions = {array(axes)}")


def reduce_window(b, x):
    require(rank := len(x.shape))
    window, strides = b.each(rank, 1, 1, 2, 3), b.each(rank, 1, 1, 1, 2)
    padding = b.each(rank, *[(0, 0)] * 5, (1, 1), (2, 0), (0, 2), (-1, 0), (1, -1), (-2, 1))
    dilations = [b.each(rank, *[1] * 7, 2) for _ in range(2)]
    if b.random() < 0.15:  # a cumulative sum
        window, strides, padding = [*[1] * (rank - 1), x.shape[-1]], [1] * rank, [(0, 0)] * rank
        padding[-1], dilations = (x.shape[-1] - 1, 0), [strides, strides]
    require(min(window) > 0)

    def function(combine, value, first):
        taps = reference.taps(value, first, window, strides, padding, *dilations)
        return reduce(combine, (tap for _, tap in taps))

    attributes = (
        f"window_dimensions = {array(window)}, window_strides = {array(strides)}, "
        f"base_dilations = {array(dilations[0])}, window_dilations = {array(dilations[1])}, "
        f"padding = {pairs(padding)}"
    )
    return operation("reduce_window", **_reduction(b, x, function), attributes=attributes)


def sort(b, x):
    require(x.shape and not b.has_specials)
    axis, scalar = b.randrange(len(x.shape)), tensor((), x.dtype)

    def write(writer, name):
        p, q, less = (writer.fresh() for _ in range(3))
        return writer.assign(
            f'"stablehlo.sort"({name}) ({{ ^bb0({p}: {scalar}, {q}: {scalar}): {less} = '
            f"stablehlo.compare LT, {p}, {q} : ({scalar}, {scalar}) -> tensor<i1> stablehlo.return "
            f"{less} : tensor<i1> }}) {{dimension = {axis}}} : ({x.type}) -> {x.type}"
        )

    def compute(value):
        require(not np.isnan(widened(value)).any())  # whose place would be undefined
        return np.sort(widened(value), axis).astype(x.dtype)

    return Node(compute(x.value), "operation", [x], compute, write)


def _indexing(b, x):
    """What gathers and scatters share: indices, and the role of each axis."""
    require(x.shape and x.value.size)
    rank = len(x.shape)
    batching = [b.randrange(rank)] if b.random() < 0.2 else []
    free = [axis for axis in range(rank) if axis not in batching]
    indexed = b.sample(free, min(len(free), b.choice([0, 1, 1, 1, 1, 2, 2])))
    collapsed = [axis for axis in free if b.random() < (0.7 if axis in indexed else 0.1)]
    sizes = [b.choice([size, size, b.randint(1, size)]) for size in x.shape]
    sizes = [1 if axis in (*collapsed, *batching) else size for axis, size in enumerate(sizes)]
    batch = [*(x.shape[axis] for axis in batching), *b.each(b.choice([0, 1, 1, 2]), 1, 2, 4, 5)]
    dtype = b.choice(["int32", "int32", "int64", "uint8"])
    indices = b.leaf([*batch, len(indexed)], dtype, -1, max(x.shape[a] for a in indexed or [0]))
    whole = len(batch) + rank - len(collapsed) - len(batching)
    offsets = sorted(b.sample(range(whole), whole - len(batch)))
    order = np.argsort([*(axis for axis in range(whole) if axis not in offsets), *offsets])
    return indices, indexed, batching, collapsed, sizes, offsets, order


def gather(b, x):
    indices, indexed, batching, collapsed, sizes, offsets, order = _indexing(b, x)
    attributes = (
        f"dimension_numbers = #stablehlo.gather<offset_dims = {offsets}, collapsed_slice_dims = "
        f"{collapsed}, operand_batching_dims = {batching}, start_indices_batching_dims = "
        f"{[0] * len(batching)}, start_index_map = {indexed}, index_vector_dim = "
        f"{len(indices.shape) - 1}>, slice_sizes = {array(sizes)}"
    )

    def compute(*operands):
        return reference.gather(*operands, indexed, batching, collapsed, sizes).transpose(order)

    return operation("gather", [x, indices], compute, attributes)


def scatter(b, x):
    indices, indexed, batching, collapsed, sizes, offsets, order = _indexing(b, x)
    like = reference.gather(x.value, indices.value, indexed, batching, collapsed, sizes)
    updates, combiner = b.like(like.transpose(order).shape, x.dtype), b.choice(["add", *COMBINERS])
    attributes = (
        f"scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = {offsets}, "
        f"inserted_window_dims = {collapsed}, input_batching_dims = {batching}, "
        f"scatter_indices_batching_dims = {[0] * len(batching)}, scatter_dims_to_operand_dims = "
        f"{indexed}, index_vector_dim = {len(indices.shape) - 1}>"
    )

    def compute(value, where, new):
        def function(value, new):
            new, combine = new.transpose(np.argsort(order)), COMBINERS[combiner]
            return reference.scatter(value, where, new, indexed, batching, sizes, combine)

        return exact_sum(function, x.dtype, value, new)

    return operation("scatter", [x, indices, updates], compute, attributes, combiner)


def _weight(b, shape, dtype):
    """An operand as models store it: plainly, transposed, scaled, or one of a stack."""
    limit = 1 if np.dtype(dtype).itemsize == 2 else 3
    leaf = partial(b.leaf, dtype=dtype, low=-limit, high=limit)
    match b.choice(["plain", "plain", "earlier", "transposed", "scaled", "stacked"]):
        case "earlier":
            return b.like(shape, dtype, low=-limit, high=limit)
        case "transposed":
            order = b.order(len(shape))
            return permuted(leaf([shape[axis] for axis in np.argsort(order)]), order)
        case "scaled":
            return combined("multiply", leaf(shape), spread(leaf(()), [], shape))
        case "stacked":
            starts = [b.index(3, np.dtype(np.int32)), *[constant(0, np.int32)] * len(shape)]
            return reshaped(window_of(leaf([3, *shape]), starts, [1, *shape]), shape)
    return leaf(shape)


def dot(b, x):
    axes = b.order(len(x.shape))[::-1]
    contracted = axes[: b.choice([0, *[1] * 7, 2])]
    batch = axes[len(contracted) :][: b.choice([0, 0, 0, 1, 2])]
    free = b.choice([[], b.each(2, *SIZES), [b.choice(SIZES)], *[[b.choice(MATRIX_SIZES)]] * 5])
    letters = ["abcde"[axis] for axis in (*batch, *contracted)] + list("yz"[: len(free)])
    sizes = dict(
        zip([*"abcde"[: len(x.shape)], *"yz"[: len(free)]], [*x.shape, *free], strict=True)
    )
    letters = "".join(letters[at] for at in b.order(len(letters)))
    sides = [
        (x, "abcde"[: len(x.shape)]),
        (_weight(b, [sizes[c] for c in letters], x.dtype), letters),
    ]
    (left, of_left), (right, of_right) = sides[:: b.choice([1, 1, 1, -1])]
    batch, contracted = (["abcde"[axis] for axis in each] for each in (batch, contracted))
    kept = "".join([*batch, *(c for c in of_left + of_right if c not in (*batch, *contracted))])
    require(math.prod(sizes[c] for c in kept) <= MAX_ELEMENTS)
    numbers = ", ".join(
        f"{side}_{kind}_dimensions = {[own.index(c) for c in chosen]}"
        for kind, chosen in (("batching", batch), ("contracting", contracted))
        for side, own in (("lhs", of_left), ("rhs", of_right))
    )
    dtype = x.dtype
    if dtype.itemsize < 4 and b.random() < 0.3:
        dtype = np.dtype(np.float32 if is_float(dtype) else np.int32)
    function = partial(np.einsum, f"{of_left},{of_right}->{kept}")
    attributes = f"dot_dimension_numbers = #stablehlo.dot<{numbers}>"
    result = operation(
        "dot_general", [left, right], partial(exact_sum, function, dtype), attributes
    )
    return epilogue(b, result) if b.random() < 0.3 else result


def convolution(b, x):
    require(len(x.shape) >= 3 and x.value.size)
    rank, spatial = len(x.shape), len(x.shape) - 2
    usual = [list(range(rank)), [0, *range(2, rank), 1]]
    of_image, of_kernel, of_result = (b.choice([*usual, b.order(rank)]) for _ in range(3))
    count, channels = x.shape[of_image[0]], x.shape[of_image[-1]]
    of_features = b.random() < 0.85
    divided = channels if of_features else count
    groups = b.choice([1, 1, 1, divided, 2 if divided % 2 == 0 else 1])
    shape = [*b.each(spatial, 1, 1, 2, 3, 3), channels // (groups if of_features else 1)]
    shape.append(groups * b.choice([1, 1, 2] if groups > 2 else [1, 2, 4, 16, 20, 33]))
    kernel = _weight(b, [shape[at] for at in np.argsort(of_kernel)], x.dtype)
    strides, rhs_dilation = (b.each(spatial, 1, 1, 1, 2) for _ in range(2))
    lhs_dilation, flips = b.each(spatial, *[1] * 6, 2), b.each(spatial, *[False] * 12, True)
    padding = b.each(spatial, *[(0, 0), (1, 1)] * 3, (2, 0), (0, 3), (-1, 2), (2, -1), (-1, -1))
    # A compiler may leave out the products with padding, which only differs for these weights.
    require(np.isfinite(widened(kernel.value)).all())

    def function(image, weights):
        weights = np.flip(weights.transpose(of_kernel), np.flatnonzero(flips))
        window = strides, padding, lhs_dilation, rhs_dilation
        result = reference.convolution(
            image.transpose(of_image), weights, *window, of_features, groups
        )
        return result.transpose(np.argsort(of_result))

    def layout(names, order):
        return f"[{', '.join(str(names[at]) for at in np.argsort(order))}]"

    image_axes, kernel_axes = ["b", *range(spatial), "f"], [*range(spatial), "i", "o"]
    attributes = (
        f"dimension_numbers = #stablehlo.conv<{layout(image_axes, of_image)}x"
        f"{layout(kernel_axes, of_kernel)}->{layout(image_axes, of_result)}>, "
        f"window_strides = {array(strides)}, padding = {pairs(padding)}, "
        f"lhs_dilation = {array(lhs_dilation)}, rhs_dilation = {array(rhs_dilation)}, "
        f"window_reversal = array<i1: {str(flips)[1:-1].lower()}>, "
        f"feature_group_count = {groups if of_features else 1}, "
        f"batch_group_count = {1 if of_features else groups}"
    )
    result = operation(
        "convolution", [x, kernel], partial(exact_sum, function, x.dtype), attributes
    )
    return epilogue(b, result) if b.random() < 0.4 else result


def _region(b, parameters):
    """A result with the type of the last parameter, and the outer nodes that it uses."""
    require(b.depth < 2)
    outer, x = b.nodes, parameters[-1]
    b.nodes, b.depth = [*outer, *parameters], b.depth + 1
    try:
        b.extend(b.randint(1, 3))
        result = b.nodes[-1]
    finally:
        b.nodes, b.depth = outer, b.depth - 1
    if result.shape != x.shape:
        flat = reshaped(result, [result.value.size])
        flat = padded(flat, constant(1, flat.dtype), [0], [x.value.size - flat.value.size], [0])
        result = reshaped(flat, x.shape)
    result = result if result.dtype == x.dtype else converted(result, x.dtype)
    result = combined("add", result, x) if b.random() < 0.5 else result
    known = {*outer, *parameters}
    used = [result, *(each for node in in_order([result], known) for each in node.operands)]
    outside = (n for n in used if n in outer or n.role in ("argument", "weight"))
    return result, [node for node in dict.fromkeys(outside) if node not in parameters]


def loop(b, x):
    dtype = np.dtype(b.choice(["int32", "int32", "int32", "int64", "int8", "uint32"]))
    step = b.choice([1, 1, 1, 2, 3, 5, *[-1, -2] * (dtype.kind == "i")])
    first = b.randint(0 if dtype.kind == "u" else -5, 4)
    last = first + b.randint(0, 4 * abs(step)) * (1 if step > 0 else -1)
    counter, carried = Node(np.array(first, dtype), "parameter"), Node(x.value, "parameter")
    direction = b.choice(["LT", "LT", "LE"] if step > 0 else ["GT", "GE"])
    condition = compared(direction, counter, constant(last, dtype))
    if b.random() < 0.2:
        mirrored = direction.translate(str.maketrans("LG", "GL"))
        condition = compared(mirrored, constant(last, dtype), counter)
    following = combined("add", counter, constant(step, dtype))
    result, captured = _region(b, [counter, carried])
    start = Node(counter.value, b.choice(["constant", "constant", "argument"]))
    gives_counter = b.random() < 0.1

    def compute(i, value, *outside):
        while evaluate(condition, {counter: i}):
            known = {counter: i, carried: value, **dict(zip(captured, outside, strict=True))}
            i, value = evaluate(following, known), evaluate(result, known)
        return i if gives_counter else value

    def write(writer, i, value, *outside):
        p, q, types = writer.fresh(), writer.fresh(), f"{counter.type}, {x.type}"
        names = {counter: p, carried: q, **dict(zip(captured, outside, strict=True))}
        name = writer.fresh()
        writer.lines.append(
            f"{name}:2 = stablehlo.while({p} = {i}, {q} = {value}) : {types} cond {{"
        )
        writer.lines.append(f"stablehlo.return {writer.write([condition], names)[0]} : tensor<i1>")
        writer.lines.append("} do {")
        returned = ", ".join(writer.write([following, result], names))
        writer.lines.append(f"stablehlo.return {returned} : {types} }}")
        return f"{name}#{0 if gives_counter else 1}"

    operands = [start, x, *captured]
    return Node(compute(*(each.value for each in operands)), "operation", operands, compute, write)


def branch(b, x):
    inside = Node(x.value, "parameter")
    results, captures = zip(*(_region(b, [inside]) for _ in range(2)), strict=True)
    captured = list(dict.fromkeys(node for each in captures for node in each))

    def compute(choice, value, *outside):
        known = {inside: value, **dict(zip(captured, outside, strict=True))}
        return evaluate(results[0 if choice == 0 else 1], known)

    def write(writer, choice, value, *outside):
        names = {inside: value, **dict(zip(captured, outside, strict=True))}
        name = writer.assign(f'"stablehlo.case"({choice}) ({{')
        for result, end in zip(results, ["}, {", f"}}) : (tensor<i32>) -> {x.type}"], strict=True):
            writer.lines.append(
                f"stablehlo.return {writer.write([result], names)[0]} : {x.type} {end}"
            )
        return name

    operands = [b.index(0, np.dtype(np.int32)), x, *captured]
    return Node(compute(*(each.value for each in operands)), "operation", operands, compute, write)


OPERATIONS = [
    *[binary, dot, convolution] * 4,
    *[slice_, pad, reshape, transpose, dynamic_slice, dynamic_update_slice] * 2,
    *[gather, scatter, reduce_window, loop, convert] * 2,
    *(unary, divide, epilogue, select, clamp, bitcast, iota, broadcast, reverse, concatenate),
    *(reduce_, sort, branch),
]
