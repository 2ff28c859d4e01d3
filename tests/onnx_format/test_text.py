"""The operators on text, against ONNX Runtime on seeded untidy strings."""

import locale

import numpy as np
import pytest
from onnx import TensorProto, helper
from oracles import onnxruntime

import pjrtctx.onnx

PIECES = [*"aabAé É,. 1ß日", "the", "The", "  ", ""]
TOKENS = {"domain": "com.microsoft", "mark": 0, "mincharnum": 1, "pad_value": "#"}
WORDS = {"locale": "C.UTF-8", "stopwords": ["the", "é"]}


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        *(("Tokenizer", TOKENS | {"tokenexp": each}) for each in (r"\w+", "a|ab", r"\pL+", ".")),
        ("Tokenizer", TOKENS | {"tokenexp": "[[:alpha:]]+", "mincharnum": 2, "mark": 1}),
        ("Tokenizer", TOKENS | {"separators": [" ", "[,.]+"], "mincharnum": 2}),
        ("StringNormalizer", WORDS | {"case_change_action": "LOWER"}),
        ("StringNormalizer", WORDS | {"case_change_action": "UPPER", "is_case_sensitive": 1}),
        ("RegexFullMatch", {"pattern": r"[\w ]*"}),
        ("StringSplit", {"delimiter": ",", "maxsplit": 1}),
        ("MurmurHash3", {"domain": "com.microsoft", "seed": 7}),
        ("MurmurHash3", {"domain": "com.microsoft", "positive": 0}),
    ],
)
def test_an_operator(kind, attributes):
    outputs = ["y", "counts"][: 1 + (kind == "StringSplit")]
    graph = helper.make_graph(
        [helper.make_node(kind, ["x"], outputs, **attributes)],
        "g",
        [helper.make_tensor_value_info("x", TensorProto.STRING, ["n"])],
        map(helper.make_empty_tensor_value_info, outputs),
    )
    opsets = helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()
    ours, theirs = (each.InferenceSession(model) for each in (pjrtctx.onnx, onnxruntime))
    random, before = np.random.default_rng(0), locale.setlocale(locale.LC_ALL)
    for count in random.integers(1, 5, 60):
        texts = ["".join(random.choice(PIECES, random.integers(5))) for _ in range(count)]
        feed = {"x": np.array(texts, object)}
        for pair in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            np.testing.assert_array_equal(*pair, strict=True)
    assert locale.setlocale(locale.LC_ALL) == before
