"""Builds a graph node by node. ONNX Runtime runs each one at every size, so the graph is valid."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper
from oracles import onnx_runtime

MOST_ELEMENTS, LARGEST = 200_000, 1e4


class Unsuitable(Exception):
    """The operands do not suit an operator, so the generator tries another."""


def need(condition):
    if not condition:
        raise Unsuitable


@dataclass(eq=False)
class Tensor:
    """A value of the graph, with an array for each of the sizes that the graph is run at."""

    name: str
    arrays: list
    is_exact: bool = True  # no rounding went into it, so it may be rounded, compared or sorted
    is_weight: bool = False
    node: onnx.NodeProto | None = None
    operands: list = field(default_factory=list)

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def shape(self):
        """Has None for a size that varies."""
        sizes = zip(*(each.shape for each in self.arrays), strict=True)
        return tuple(each[0] if len(set(each)) == 1 else None for each in sizes)

    def declared(self):
        shape = [f"{self.name}{axis}" if n is None else n for axis, n in enumerate(self.shape)]
        return helper.make_tensor_value_info(self.name, number_of(self.dtype), shape)


def number_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def in_order(results, inputs=()):
    """Returns all that the results are made from, short of `inputs`, with operands first."""
    found = {}

    def visit(tensor):
        if tensor not in found:
            for operand in () if tensor in inputs else tensor.operands:
                visit(operand)
            found[tensor] = None

    for result in results:
        visit(result)
    return list(found)


def serialize(opset, results, inputs=()):
    """Returns a model that computes `results`, and its feeds. `inputs` are fed and not computed."""
    tensors = in_order(results, inputs)
    fed = [t for t in tensors if not t.is_weight and (t in inputs or t.node is None)]
    nodes = {id(t.node): t.node for t in tensors if t.node and t not in fed}
    made = {name for node in nodes.values() for name in node.output}
    fed = [each for each in fed if each.name not in made]  # another output of a node that stays
    graph = helper.make_graph(
        nodes.values(),
        "fuzzed",
        [each.declared() for each in fed],
        [helper.make_tensor_value_info(t.name, number_of(t.dtype), None) for t in results],
        [numpy_helper.from_array(t.arrays[0], t.name) for t in tensors if t.is_weight],
    )
    feeds = [{t.name: t.arrays[at] for t in fed} for at in range(len(results[0].arrays))]
    return _model(graph, opset), feeds


def _model(graph, opset):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


class Builder:
    def __init__(self, random, opset, dtype, runs):
        self.random, self.opset, self.dtype, self.runs = random, opset, np.dtype(dtype), runs
        self._names = (f"v{n}_" for n in itertools.count())

    def choose(self, *options):
        return options[self.random.integers(len(options))]

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def maybe(self, value):
        return value if self.between(0, 1) else None

    def input(self, arrays):
        return Tensor(next(self._names), [np.asarray(each) for each in arrays])

    def quarters(self, shapes):
        """Returns an input of small multiples of a quarter, whose sums and products are exact."""
        return self.input((self.random.integers(-12, 13, s) / 4).astype(self.dtype) for s in shapes)

    def constant(self, array, is_exact=True):
        return Tensor(next(self._names), [np.asarray(array)] * self.runs, is_exact, True)

    def number(self, value):
        return self.constant(np.array(value, self.dtype))

    def weight(self, *shape, scale=1.0, low=None):
        need(None not in shape)
        array = self.random.standard_normal(shape) * scale
        array = array if low is None else low + abs(array)
        return self.constant(np.asarray(array, self.dtype), is_exact=False)

    def integers(self, dtype, *shape, low=0, high=100):
        need(None not in shape)
        return self.constant(self.random.integers(low, high, shape).astype(dtype))

    def exact(self, kind, *operands, **attributes):
        """Adds a node whose results are exact if its operands are."""
        return self(kind, *operands, is_exact=True, **attributes)

    def since(self, opset, kind, x, attribute, value, **attributes):
        """Adds an exact node whose `attribute` became an input in `opset`."""
        if self.opset < opset:
            return self.exact(kind, x, **{attribute: value}, **attributes)
        return self.exact(kind, x, np.int64(np.atleast_1d(value)), **attributes)

    def __call__(self, kind, *operands, outputs=1, is_exact=False, reads=(), **attributes):
        """Adds a node. `reads` are the tensors that its subgraphs use."""
        given = [o if o is None or isinstance(o, Tensor) else self.constant(o) for o in operands]
        names = [next(self._names) for _ in range(outputs)]
        domain, _, kind = kind.rpartition(".")
        inputs = [each.name if each else "" for each in given]
        while inputs and not inputs[-1]:
            inputs.pop()
        node = helper.make_node(kind, inputs, names, domain=domain, **attributes)
        used = list(dict.fromkeys([*filter(None, given), *reads]))
        is_exact = is_exact and all(each.is_exact for each in used)
        results = [
            Tensor(name, list(arrays), is_exact, False, node, used)
            for name, arrays in zip(names, self._run(node, used), strict=True)
        ]
        return results[0] if outputs == 1 else results

    def _run(self, node, used):
        fed = [each for each in used if not each.is_weight]
        graph = helper.make_graph(
            [node],
            "node",
            [each.declared() for each in fed],
            list(map(helper.make_empty_tensor_value_info, node.output)),
            [numpy_helper.from_array(t.arrays[0], t.name) for t in used if t.is_weight],
        )
        feeds = [{t.name: t.arrays[at] for t in fed} for at in range(self.runs)]
        try:
            results = onnx_runtime(_model(graph, self.opset), feeds)
        except Exception as error:  # its exceptions have no common base
            raise Unsuitable from error
        for arrays in (columns := list(zip(*results, strict=True))):
            need(len({each.ndim for each in arrays}) == 1 and arrays[0].ndim <= 5)
            need(all(each.size <= MOST_ELEMENTS for each in arrays) and any(a.size for a in arrays))
            need(all(a.dtype.kind != "f" or (abs(a) < LARGEST).all() for a in arrays))
        return columns
