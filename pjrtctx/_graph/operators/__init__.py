"""ONNX's operators, by family. An operator that ONNX defines as a function needs no entry."""

from collections.abc import Sequence

from pjrtctx._graph.operators import (  # noqa: F401 (importing them fills the table)
    arithmetic,
    attention,
    casts,
    classical,
    control,
    data_dependent,
    experts,
    fused,
    grouped,
    indexing,
    integers,
    legacy,
    linear,
    lookups,
    normalization,
    packed,
    quantization,
    random,
    recurrent,
    reductions,
    resize,
    rotary,
    sampling,
    sequences,
    shapes,
    signal,
    stateful,
    text,
    trees,
    windows,
)
from pjrtctx._graph.operators.table import TABLE

__all__ = ["EXACT_SIZES", "NEWEST_OPSET", "TABLE", "known_inputs"]

NEWEST_OPSET = 29

# These have no rule for a size that varies, so they are compiled for each size.
EXACT_SIZES = ("Col2Im", "DeformConv", "Det", "MaxRoiPool", "MaxUnpool")

_KNOWN_IN_FUNCTIONS = {
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "LogCumSumExp", "Unpack"), (1,)),
}


def known_inputs(domain: str, name: str) -> Sequence[int]:
    """Returns the positions of the inputs whose values decide an operator's shapes."""
    found = TABLE.get((domain, name))
    return found.known if found else _KNOWN_IN_FUNCTIONS.get(name, ())
