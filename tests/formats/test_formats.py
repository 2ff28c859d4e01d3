import json
import shutil

import jax
import numpy as np
import pytest
from support import (
    ADD,
    EXPORTS,
    assert_gives_saved_results,
    executables,
    export,
    floats,
    lower,
    saved_case,
)

from pjrtctx import ArgumentError, LoadError
from pjrtctx._model import symbols
from pjrtctx._types.spec import TensorSpec

A, B = floats(2, 4)


@pytest.mark.parametrize(
    "content",
    [
        ADD.encode(),
        ADD.replace("\n", "\r\n").encode("utf-8-sig"),
        b"// caf\xe9\n" + ADD.encode(),
        jax.export.export(jax.jit(jax.lax.add))(A, B).mlir_module_serialized,
    ],
    ids=["plain", "windows", "latin-1", "bytecode"],
)
def test_bare_stablehlo_whatever_its_name(cpu, tmp_path, content):
    (path := tmp_path / "my model.txt").write_bytes(content)
    np.testing.assert_array_equal(cpu.load(path).run(A, B), A + B)
    np.testing.assert_array_equal(cpu.load(path, weights=[A]).run(B), A + B)


def test_bare_stablehlo_with_open_sizes_and_several_results(cpu, tmp_path):
    (path := tmp_path / "m").write_text(ADD.replace("4x", "?x"))
    np.testing.assert_array_equal(cpu.load(path).run(A[:3], B[:3]), (A + B)[:3])
    with pytest.raises(ArgumentError, match="size without a name"):
        cpu.load(path).specialize()
    path.write_text(lower(lambda a: (a, -a), A))
    np.testing.assert_equal(cpu.load(path).run(A), (A, -A))


def test_torchax_takes_either_form_of_call(cpu):
    folder = EXPORTS / "torchax"
    model = cpu.load(folder / "model.jaxexport", weights=folder / "weights.npz")
    assert_gives_saved_results(model, folder)
    inputs, _ = saved_case(folder)
    np.testing.assert_equal(model.run((inputs,)), model.run(*inputs))


@pytest.fixture
def torch_folder(tmp_path):
    return shutil.copytree(EXPORTS / "torch_xla/model", tmp_path / "saved model")


def edit_meta(folder, change):
    meta = json.loads((folder / "functions/forward.meta").read_text())
    change(meta)
    (folder / "functions/forward.meta").write_text(json.dumps(meta))


def test_torch_xla_with_weights_from_elsewhere(cpu, torch_folder):
    weights = {path.name: np.load(path) for path in (torch_folder / "data").iterdir()}
    shutil.rmtree(torch_folder / "data")
    assert cpu.load(torch_folder).inputs[0].name == "state.fc.bias"
    assert_gives_saved_results(cpu.load(torch_folder, weights=weights), EXPORTS / "torch_xla")


def test_torch_xla_constants_keywords_unused_inputs_and_named_results(cpu, torch_folder):
    def node(type, children=(), keys=None):
        return {"type": type, "context": json.dumps(keys), "children_spec": [*children]}

    def change(meta):
        meta["input_locations"][1] = {"type_": "constant", "position": 0, "name": ""}
        meta["unused_inputs"] = [[{"position": 3}, {"shape": [], "dtype": "<class 'int'>"}]]
        leaf = node(None)
        call = [
            node("builtins.tuple", [leaf] * 2),
            node("builtins.dict", [leaf] * 2, ["scale", "n"]),
        ]
        meta["input_pytree_spec"] = json.dumps([1, node("builtins.tuple", call)])
        meta["output_pytree_spec"] = json.dumps([1, node("Output", [leaf], ["logits"])])

    edit_meta(torch_folder, change)
    (torch_folder / "constants").mkdir(exist_ok=True)
    (torch_folder / "data/fc.bias").rename(torch_folder / "constants/0")
    (image, shift, scale), (expected,) = saved_case(EXPORTS / "torch_xla")
    result = cpu.load(torch_folder).run(image, shift, n=1, scale=scale)
    np.testing.assert_allclose(result["logits"], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["../secret", "/etc/passwd", "a/../../b", "C:\\x", "..\\x"])
def test_torch_xla_names_stay_inside_the_folder(cpu, torch_folder, name):
    edit_meta(torch_folder, lambda meta: meta["input_locations"][1].update(name=name))
    with pytest.raises(LoadError, match="not a file inside its folder"):
        cpu.load(torch_folder)


def test_other_folders_are_named(cpu, tmp_path):
    (tmp_path / "model.jaxexport").touch()
    with pytest.raises(LoadError, match=r"name the model's file in it \(model.jaxexport\)"):
        cpu.load(tmp_path)
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(LoadError, match=r"tf2onnx.convert --saved-model"):
        cpu.load(tmp_path)


def test_random_keys_go_as_their_data(cpu, tmp_path):
    key = jax.random.key(7)
    model = cpu.load(export(tmp_path / "m", lambda key: jax.random.bits(key, (3,)), key))
    np.testing.assert_array_equal(model.run(jax.random.key_data(key)), jax.random.bits(key, (3,)))


def test_names_in_any_script(cpu, tmp_path):
    assert cpu.load(export(tmp_path / "m", lambda größe: -größe, A)).inputs[0].name == "größe"


def test_tokens_are_hidden(cpu, tmp_path):
    (tmp_path / "m").write_text("""
    func.func @main(%t: !stablehlo.token, %x: tensor<f32>) -> (!stablehlo.token, tensor<f32>) {
      return %t, %x : !stablehlo.token, tensor<f32>
    }""")
    assert cpu.load(tmp_path / "m").run(2.0) == 2


def test_calls_that_would_inline_without_end_are_refused(cpu, tmp_path):
    call = "func.call @f{}() : () -> ()\n"
    levels = (f"func.func @f{n}() {{ {call.format(n + 1) * 2} return }}" for n in range(60))
    text = "\n".join(levels).replace("@f0", "@main") + "func.func @f60() { return }"
    (tmp_path / "m").write_text(text)
    with pytest.raises(LoadError, match="over 5000000 operations"):
        cpu.load(tmp_path / "m")


def test_specialisations_are_bounded_and_share_their_weights(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr("pjrtctx._model.loader.MAX_PROGRAMS", 2)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), np.float32)
    model = cpu.load(
        export(tmp_path / "m", lambda w, x: x * w["w"], {"w": A}, rows), weights={"w": A}
    )
    for n in (1, 2, 3):
        model.specialize(n=n)
    np.testing.assert_array_equal(model.run(floats(2, 4)), floats(2, 4) * A)
    first, second = (each._weights for each in executables(model))
    assert first[0][1] is second[0][1]
    for dims, words in (
        ({"m": 1}, r"sizes are \['n'\]"),
        ({"n": 1.5}, "natural"),
        ({"n": 0}, ">= 1"),
    ):
        with pytest.raises(ArgumentError, match=words):
            model.specialize(**dims)


def test_expressions_of_sizes():
    a, b = jax.export.symbolic_shape("a, b")
    sizes = (2 * a * a + b, a // 2, a % b, jax.core.max_dim(a, b), 9 - a)
    specs = (TensorSpec("x", tuple(map(str, sizes)), A.dtype),)
    assert symbols.resolve(specs, {"a": 5, "b": 3}) == [(53, 2, 2, 5, 4)]


def test_a_file_with_several_functions_is_never_cut_down(cpu, tmp_path):
    both = ADD.replace("@main", "@plus") + ADD.replace("@main", "@minus").replace("add", "subtract")
    (path := tmp_path / "m").write_text(both)
    with pytest.raises(LoadError, match=r"functions are: plus, minus\. Choose one"):
        cpu.load(path)
    with pytest.raises(LoadError, match="no function named 'times'"):
        cpu.load(path, function="times")
    np.testing.assert_array_equal(cpu.load(path, function="plus").run(A, B), A + B)
    cpu.load(path, function="minus").save(tmp_path / "b")
    np.testing.assert_array_equal(cpu.load(tmp_path / "b").run(A, B), A - B)
    path.write_text(both.replace("func.func @plus", "func.func private @plus"))
    np.testing.assert_array_equal(cpu.load(path).run(A, B), A - B)


def test_a_torch_xla_folder_with_several_functions(cpu, torch_folder):
    for file in list(torch_folder.glob("functions/forward.*")):
        shutil.copy(file, file.with_stem("encode"))
        file.rename(file.with_stem("decode"))
    with pytest.raises(LoadError, match="functions are: decode, encode"):
        cpu.load(torch_folder)
    assert_gives_saved_results(cpu.load(torch_folder, function="encode"), EXPORTS / "torch_xla")
