"""Generators for arithmetic, reductions, shapes and indexing. Each extends the graph from `x`."""

import numpy as np
from onnx import helper

from fuzz_onnx.graph import need, number_of

SMOOTH = "Tanh Sigmoid Erf Softplus Softsign Elu Selu HardSigmoid HardSwish Gelu Mish Sin Cos Exp"
END = 2**63 - 1


def an_axis(g, x):
    need(x.rank)
    return g.between(-x.rank if g.opset >= 11 else 0, x.rank - 1)


def a_partner(g, x):
    """Returns something that broadcasts against `x`: a number, a weight or another input."""
    kept = [g.between(0, 2) > 0 for _ in x.shape]
    if g.between(0, 1):
        shapes = [[n if k else 1 for n, k in zip(a.shape, kept, strict=True)] for a in x.arrays]
        return g.quarters(shapes)
    shape = [n if n and k else 1 for n, k in zip(x.shape, kept, strict=True)]
    return g.choose(g.number(g.between(1, 6) / 2), g.weight(*shape[g.between(0, x.rank) :]))


def size_of(g, x, axis):
    return g.exact("Gather", shape_of(g, x), np.int64([axis % x.rank]))


def shape_of(g, x):
    shape = g("Shape", x)
    shape.is_exact = True
    return shape


def as_float(g, x):
    return g.exact("Cast", x, to=number_of(g.dtype))


def activation(g, x):
    if g.between(0, 1):
        return g(g.choose(*SMOOTH.split(), "LeakyRelu"), x)
    if g.between(0, 2):
        return g.exact(g.choose("Relu", "Abs", "Neg", "Identity"), x)
    if g.opset < 11:
        return g.exact("Clip", x, min=g.maybe(-1.0), max=g.maybe(2.0))
    return g.exact("Clip", x, g.maybe(g.number(-1)), g.maybe(g.number(2)))


def arithmetic(g, x):
    kind = g.choose("Add", "Add", "Sub", "Mul", "Max", "Min", "Sum", "Mean", "PRelu")
    return g(kind, x, a_partner(g, x), is_exact=kind in ("Add", "Sub", "Max", "Min"))


def quotient(g, x):
    positive = g.exact("Add", g.exact("Abs", x), g.number(0.5))
    if g.between(0, 1):
        return g("Div", a_partner(g, x), g(g.choose("Sqrt", "Reciprocal", "Identity"), positive))
    return g("Pow", positive, g.number(g.choose(2, 3, 0.5, -1, 1.5)))


def rounding(g, x):
    need(x.is_exact and g.dtype == np.float32)
    divisor = g.number(g.choose(3, 7, 41, 49, 0.75, 255))
    x = g.exact("Div", g.exact("Mul", x, divisor), divisor if g.between(0, 1) else g.number(3))
    return g.exact(g.choose("Floor", "Ceil", "Round"), x)


def whole_numbers(g, x):
    need(x.is_exact)
    dtype = g.choose(np.int32, np.int64)
    n = g.exact("Cast", x, to=number_of(dtype))
    match g.choose("Div", "Mod", "Pow", "ReduceMean"):
        case "ReduceMean":
            large = g.exact("Add", n, dtype(2**24))
            mean = g.since(18, "ReduceMean", large, "axes", [an_axis(g, x)])
            n = g.exact("Sub", mean, dtype(2**24))
        case "Pow":
            n = g.exact("Pow", g.exact("Add", g.exact("Abs", n), dtype(1)), dtype(g.between(-2, 3)))
        case kind:
            divisor = g.exact("Add", g.exact("Abs", n), dtype(1))  # zero, where padding is -1
            n = g.exact(kind, *g.choose((n, dtype(g.choose(-3, 2))), (dtype(-17), divisor)))
    return as_float(g, n)


def selection(g, x):
    need(x.is_exact and (other := a_partner(g, x)).is_exact)
    condition = g.exact(g.choose("Less", "Greater", "Equal", "LessOrEqual"), x, other)
    condition = g.exact("Not", condition) if g.between(0, 1) else condition
    return g.exact("Where", condition, x, a_partner(g, x))


def reduction(g, x):
    kind = "Reduce" + g.choose("Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp")
    axes = list({an_axis(g, x) % x.rank for _ in range(g.between(1, 2))})
    y = g.since(13 if kind == "ReduceSum" else 18, kind, x, "axes", axes, keepdims=g.between(0, 1))
    y.is_exact &= kind in ("ReduceMax", "ReduceMin")
    return g("Sub", x, y) if y.rank == x.rank and g.between(0, 1) else y


def ranking(g, x):
    need(x.is_exact)
    axis = an_axis(g, x)
    if g.between(0, 1):
        last = g.maybe(1) if g.opset >= 12 else None
        kind, keeps = g.choose("ArgMax", "ArgMin"), g.between(0, 1)
        return as_float(g, g.exact(kind, x, axis=axis, keepdims=keeps, select_last_index=last))
    largest = g.maybe(0) if g.opset >= 11 else None
    values, places = g.since(
        10, "TopK", x, "k", g.between(1, 3), axis=axis, largest=largest, outputs=2
    )
    return g.exact("Add", values, as_float(g, places))


def running_total(g, x):
    axis = np.int64(an_axis(g, x))
    return g("CumSum", x, axis, exclusive=g.between(0, 1), reverse=g.between(0, 1))


def transpose(g, x):
    need(x.rank > 1)
    return g.exact("Transpose", x, perm=g.random.permutation(x.rank).tolist())


def reshape(g, x):
    axis = an_axis(g, x) % x.rank
    sizes = [size_of(g, x, each) for each in range(x.rank)]
    match g.between(0, 5):
        case 0:
            return g.exact("Flatten", x, axis=axis)
        case 1:
            return g.since(13, "Unsqueeze", x, "axes", [axis])
        case 2:
            return g.since(13, "Squeeze", x, "axes", [axis])
        case 3:
            sizes[axis : axis + 2] = [np.int64([-1])]
        case 4:
            sizes[axis : axis + 1] = g.choose([[2], [-1]], [[-1], [2]], [[-1], [4]])
        case _:
            sizes = [sizes[each] for each in g.random.permutation(x.rank)]
    return g.exact("Reshape", x, g.exact("Concat", *sizes, axis=0))


def take_slice(g, x):
    axis, start = an_axis(g, x), g.choose(0, 0, 1, 2, -1, -3)
    end, step = g.choose(END, END, -1, 3, 5), g.choose(1, 1, 1, 2, 3, -1, -2)
    if g.opset < 10:
        return g.exact("Slice", x, starts=[start], ends=[end], axes=[axis])
    starts, ends = [start], [g.choose(-END, 0) if step < 0 else end]
    if g.between(0, 2) == 0:
        half = g.exact("Div", size_of(g, x, axis), np.int64([2]))
        starts, ends = g.choose((half, ends), (starts, half))
    return g.exact("Slice", x, starts, ends, [axis], [step])


def concatenate(g, x):
    axis = an_axis(g, x)
    lengths = g.choose([2] * g.runs, g.random.integers(0, 9, g.runs))
    shapes = [list(each.shape) for each in x.arrays]
    for shape, length in zip(shapes, lengths, strict=True):
        shape[axis] = length
    parts = [x, g.quarters(shapes), g.exact("Neg", x)]
    order = g.random.permutation(3)[: g.between(2, 3)]
    return g.exact("Concat", *(parts[each] for each in order), axis=axis)


def split(g, x):
    count = 2 if g.opset >= 18 else None
    return g.choose(*g.exact("Split", x, axis=an_axis(g, x), num_outputs=count, outputs=2))


def pad(g, x):
    need(x.rank)
    mode = g.choose("constant", "constant", "reflect", "edge", "wrap")
    pads = [g.choose(0, 0, 1, 2, -1 if mode == "constant" else 3) for _ in range(2 * x.rank)]
    need(all(each.size for each in x.arrays))
    if g.opset < 11:
        return g.exact("Pad", x, pads=pads, mode=mode, value=g.maybe(1.5))
    return g.exact("Pad", x, pads, g.maybe(g.number(1.5)), mode=mode)


def repeat(g, x):
    need(x.rank)
    if g.between(0, 1):
        return g.exact("Tile", x, [g.choose(1, 1, 2) for _ in x.shape])
    sizes = g.exact("Concat", size_of(g, x, an_axis(g, x)), [1] * x.rank, axis=0)
    return g.exact("Expand", x, sizes)


def gather(g, x):
    axis = an_axis(g, x)
    need(all(each.shape[axis] for each in x.arrays))

    def places(shape_for):
        sizes = ((each.shape[axis], shape_for(each)) for each in x.arrays)
        return g.input(g.random.integers(-n * (g.opset >= 11), n, s) for n, s in sizes)

    match g.between(0, 4):
        case 0:
            return g.exact("Gather", x, np.int64(g.choose(0, -1, [0, 0], [[1], [0]])), axis=axis)
        case 1:
            return g.exact("Gather", x, places(lambda a: a.shape[:1]), axis=axis)
        case 2:
            return g.exact("GatherElements", x, places(np.shape), axis=axis)
        case 3:
            axis = 0
            need(all(map(len, x.arrays)))
            return g.exact("GatherND", x, places(lambda a: (a.shape[-1], 1)))
    updates = g.exact("Neg", x)
    return g.exact("ScatterElements", x, places(np.shape), updates, axis=axis, reduction="add")


def positions(g, x):
    """Counts along an axis, as position ids and causal masks do."""
    axis = an_axis(g, x) % x.rank
    limit = g.exact("Gather", shape_of(g, x), np.int64(axis))
    steps = as_float(g, g.exact("Range", np.int64(0), limit, np.int64(1)))
    match g.between(0, 3):
        case 0:
            return g.exact("Trilu", x, np.int64(g.between(-1, 1)), upper=g.between(0, 1))
        case 1:
            return g("Div", x, g("Sqrt", g("Add", as_float(g, limit), g.number(1))))
        case 2:
            one = helper.make_tensor("one", number_of(g.dtype), [1], [1])
            return g.exact("Add", x, g.exact("ConstantOfShape", shape_of(g, x), value=one))
    return g.exact("Add", x, g.exact("Reshape", steps, [-1] + [1] * (x.rank - 1 - axis)))


def control_flow(g, x):
    name = f"{x.name}{g.between(0, 10**9)}"

    def typed(suffix, dtype=x.dtype, shape=None):
        return helper.make_tensor_value_info(name + suffix, number_of(dtype), shape)

    def node(kind, inputs, output):
        return helper.make_node(kind, inputs, [name + output])

    if g.between(0, 1):
        branches = {
            key: helper.make_graph([node(kind, [x.name], key)], key, [], [typed(key)])
            for key, kind in (("then_branch", "Neg"), ("else_branch", "Abs"))
        }
        flag = g.input(g.random.integers(0, 2, g.runs).astype(bool))
        by_size = g.exact("Greater", size_of(g, x, an_axis(g, x)), [5])
        return g.exact("If", g.choose(flag, by_size), reads=[x], **branches)
    nodes = [node("Add", [name + "state", x.name], "sum"), node("Tanh", [name + "sum"], "next")]
    body = helper.make_graph(
        [*nodes, node("Identity", [name + "go"], "more")],
        "body",
        [typed("i", np.int64, []), typed("go", bool, []), typed("state")],
        [typed("more", bool, []), typed("next")],
    )
    trips = g.choose(np.int64(g.between(0, 6)), g.input(g.random.integers(0, 4, g.runs)))
    return g("Loop", trips, g.maybe(np.True_), x, body=body, reads=[x])


GENERATORS = [
    *(activation, activation, arithmetic, arithmetic, quotient, rounding, whole_numbers),
    *(selection, reduction, reduction, ranking, running_total, transpose, reshape, reshape),
    *(take_slice, concatenate, split, pad, repeat, gather, positions, control_flow),
]
