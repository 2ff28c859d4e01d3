"""Finds the work on bytes that a file spells out between QuantizeLinear and DequantizeLinear.

What is not found here still costs little, since a kernel's epilogue reads and writes bytes.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pjrtctx._graph.graph import OWN, Node, Stub
from pjrtctx._types.dtypes import Array

Q, DQ = "QuantizeLinear", "DequantizeLinear"
MOST_TERMS = 2**31 // 255**2  # products of bytes whose sum int32 is sure to hold
_BYTES = np.int8, np.uint8
_PICKING = "Flatten", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"


def raised(
    nodes: Sequence[Node], constants: dict[str, Array | Stub], outputs: Sequence[str]
) -> list[Node]:
    """Returns the nodes, with the last of each pattern replaced. The others become unused."""
    if not any(node.kind == DQ for node in nodes):
        return list(nodes)
    graph = _Graph(nodes, constants, outputs)
    for node in nodes:
        graph.make_unsigned(node)
    return [new for node in nodes for new in graph.replacement(node)]


class _Graph:
    def __init__(
        self, nodes: Sequence[Node], constants: dict[str, Array | Stub], outputs: Sequence[str]
    ) -> None:
        self._constants = constants
        self._makers = {name: node for node in nodes for name in node.makes()}
        self._readers = defaultdict[str, list[Node | None]](list, {n: [None] for n in outputs})
        for node in nodes:
            for name in node.reads():
                self._readers[name].append(node)

    def make_unsigned(self, node: Node) -> None:
        """Moves signed bytes up by 128, as the kernels want them, if nothing else sees them."""
        readers = self._readers[node.outputs[0]] if node.kind == Q else []
        together = [x for x in readers if x and x.kind == DQ and x.inputs[0] == node.outputs[0]]
        if not readers or together != readers or not all(map(self._is_uniform, [node, *together])):
            return
        zeros: list[Any] = [self._constants.get(_zero(each)) for each in (node, *together)]
        if all(isinstance(zero, np.ndarray) and zero.dtype == np.int8 for zero in zeros):
            for each, zero in zip([node, *together], zeros, strict=True):
                each.inputs[2] += "/pjrtctx"
                self._constants[each.inputs[2]] = np.array(np.int16(128) + zero, np.uint8)

    def replacement(self, node: Node) -> list[Node]:
        if node.kind == Q and (picked := self._picked(node)):
            return [picked]
        if node.kind != Q:
            return [self._product(node, "") or node]
        source = self._makers.get(node.inputs[0])
        is_alone = self._readers[node.inputs[0]] == [node] and self._is_uniform(node)
        if not (source and is_alone and (product := self._product(source, node.inputs[1]))):
            return [node]
        # The product divides by the scale, as a part of its own factor.
        product.outputs = [f"{node.inputs[0]}/pjrtctx"]
        self._constants[one := "one/pjrtctx"] = np.ones((), np.float32)
        return [product, replace(node, inputs=[*product.outputs, one, *node.inputs[2:]])]

    def _is_plain(self, node: Node) -> bool:
        scale = self._constants.get(node.inputs[1])
        is_usual = not any(map(node.attributes.get, ("block_size", "output_dtype", "precision")))
        return is_usual and scale is not None and scale.dtype == np.float32

    def _is_uniform(self, node: Node) -> bool:
        """Returns whether a Q or a DQ has one scale, which is an ordinary number."""
        scale = self._constants.get(node.inputs[1])
        is_known = self._is_plain(node) and isinstance(scale, np.ndarray) and scale.size == 1
        return is_known and bool(1e-30 < np.asarray(scale).item() < 1e30)

    def _dequantizer(self, name: str) -> Node | None:
        node = self._makers.get(name)
        return node if node and node.kind == DQ and self._is_plain(node) else None

    def _picked(self, last: Node) -> Node | None:
        """A node that only picks elements can pick bytes, if they are made again as they were."""
        node = self._makers.get(last.inputs[0])
        if not node or node.kind not in _PICKING or node.domain or len(node.outputs) > 1:
            return None
        first, zero = self._dequantizer(node.inputs[0]), self._constants.get(_zero(last))
        is_same = first and first.inputs[1:] == last.inputs[1:] and self._is_uniform(last)
        if not first or not is_same or zero is None or zero.dtype not in _BYTES:
            return None
        return replace(node, inputs=[first.inputs[0], *node.inputs[1:]], outputs=last.outputs)

    def _product(self, node: Node, divisor: str) -> Node | None:
        if node.kind not in ("Conv", "Gemm", "MatMul") or node.domain or len(node.inputs) < 2:
            return None
        x, w = map(self._dequantizer, node.inputs[:2])
        if not x or not w or not self._is_uniform(x) or not (shape := self._weight_shape(w)):
            return None
        given = dict(node.attributes)
        is_scaled = (
            given.pop("alpha", 1) != 1 or given.pop("beta", 1) != 1 or given.pop("transA", 0)
        )
        if is_scaled or (node.kind != "Conv" and len(shape) != 2):
            return None
        by_output = 0 if node.kind == "Conv" or given.get("transB") else 1
        if math.prod(shape) > MOST_TERMS * shape[by_output]:
            return None
        scales = self._constants[w.inputs[1]].shape
        is_by_output = w.attributes.get("axis", 1) in (by_output, by_output - len(shape))
        if math.prod(scales) != 1 and not (is_by_output and scales == (shape[by_output],)):
            return None
        inputs = [name for each in (x, w) for name in (*each.inputs[:2], _zero(each))]
        inputs += [*node.inputs[2:3], ""][:1]
        kind = "DequantizedConv" if node.kind == "Conv" else "DequantizedGemm"
        return replace(node, kind=kind, domain=OWN, inputs=[*inputs, divisor], attributes=given)

    def _weight_shape(self, dequantizer: Node) -> tuple[int, ...] | None:
        """Training with quantisation leaves float weights, which the graph itself quantises."""
        maker = self._makers.get(name := dequantizer.inputs[0])
        stored = self._constants.get(maker.inputs[0] if maker and maker.kind == Q else name)
        return None if stored is None else stored.shape


def _zero(node: Node) -> str:
    return [*node.inputs, ""][2]
