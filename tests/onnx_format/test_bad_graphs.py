import onnx
import pytest
from support import floats

import pjrtctx
from pjrtctx import LoadError

ADD = "g (float[100] x) => (float[100] y) { y = Add(x, w) }"


def test_all_unsupported_operators_are_listed_at_once(cpu, written):
    path = written("""g (float[2] x) => (float[2] y) {
        a = own.Mystery(x)
        b = com.microsoft.Irfft(a)
        c = Relu<slope = 2>(b)
        y = own.Mystery(c)
    }""")
    words = r"(?s)own.Mystery is not supported: .*'a' and 1 more.*Irfft.*'b'.*'slope'.*'c'"
    with pytest.raises(LoadError, match=words):
        cpu.load(path)
    report = pjrtctx.inspect(cpu, path)
    assert not report["can_run"]
    assert "Mystery" in report["obstacles"][0]


def test_a_file_that_is_cut_anywhere_is_refused(cpu, written):
    data = (path := written(ADD, w=floats(100))).read_bytes()
    for size in range(3, data.index(b"com.microsoft") - 12, 7):
        path.write_bytes(data[:size])
        with pytest.raises(LoadError, match="truncated"):
            cpu.load(path)


@pytest.mark.parametrize(
    ("location", "words"),
    [
        ("absent.data", "'absent.data', which is missing"),
        ("../w.data", "not a file inside its folder"),
        ("/etc/hostname", "not a file inside its folder"),
        ("short.data", "truncated"),
    ],
)
def test_bad_external_data(cpu, written, location, words):
    model = onnx.load(path := written(ADD, w=floats(100)), "protobuf")
    (path.parent / "short.data").write_bytes(bytes(399))
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(LoadError, match=words):
        cpu.load(path)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("g (float x) => (float y) { a = Add(x, y)  y = Neg(a) }", "has a cycle"),
        ("g (float x) => (float y) { y = Add(x, lost) }", "'lost', which nothing defines"),
        (
            """g (float x) => (float y) { y = own.f(x) }
            <domain: "own", opset_import: ["own": 1]> f (x) => (y) { y = own.f(x) }""",
            "functions form a cycle",
        ),
    ],
)
def test_a_graph_that_makes_no_sense(cpu, written, text, words):
    with pytest.raises(LoadError, match=words):
        cpu.load(written(text))


@pytest.mark.parametrize("depth", [26, 2000])
def test_deep_nesting_is_refused(cpu, tmp_path, depth):
    from pjrtctx._drivers.protobuf import integer, nested

    graph = b""
    for _ in range(depth):
        graph = nested(1, nested(4, b"If") + nested(5, nested(6, graph))) + nested(
            12, nested(1, b"y")
        )
    (tmp_path / "m").write_bytes(integer(1, 10) + nested(7, graph) + nested(8, integer(2, 21)))
    with pytest.raises(LoadError, match="nested more than 24 deep"):
        cpu.load(tmp_path / "m")
