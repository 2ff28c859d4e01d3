"""ONNX's operators, by family. An operator that ONNX defines as a function needs no entry."""

from pjrtctx._formats.onnx.operators import (  # noqa: F401 (importing them fills the table)
    arithmetic,
    attention,
    casts,
    control,
    data_dependent,
    fused,
    indexing,
    linear,
    normalization,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    shapes,
    signal,
    windows,
)
from pjrtctx._formats.onnx.operators.table import TABLE

__all__ = ["NEWEST_OPSET", "REFUSED", "TABLE"]

NEWEST_OPSET = 29

_RANDOM = "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
_TEXT = "RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer"

# By the name of an operator or of a whole domain.
REFUSED = {
    **dict.fromkeys(
        _RANDOM.split(), "draws random numbers, which must come in as an input instead"
    ),
    **dict.fromkeys(_TEXT.split(), "processes text, which XLA cannot"),
    "ImageDecoder": "decodes an image file, which XLA cannot",
    "ai.onnx.ml": "is a classical machine-learning operator, which pjrtctx does not have",
    "ai.onnx.preview.training": "is an operator for training, which pjrtctx does not have",
}
