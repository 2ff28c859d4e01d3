import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import ADD, executables, floats

from pjrtctx import ArgumentError, CompileError, export

MESH = AbstractMesh((2, 2), ("a", "b"), axis_types=(AxisType.Auto,) * 2)
W, X = floats(8, 12), floats(4, 8, seed=1)


@pytest.fixture(scope="module")
def four(open_platform):
    ctx, platform = open_platform(cpu_device_count=4)
    if len(platform.devices) < 4:
        pytest.skip("needs four GPUs")
    with ctx:
        yield platform


def split(array, *axes):
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(MESH, P(*axes)))


def per_device(function, inputs, outputs):
    return jax.shard_map(function, mesh=MESH, in_specs=inputs, out_specs=outputs, check_vma=False)


@pytest.fixture
def load(four, tmp_path):
    def load(function, *args, **keywords):
        export.save(function, tmp_path / "m", *args)
        four.load(tmp_path / "m", **keywords)
        return four.load(tmp_path / "m", **keywords)  # from the cache

    return load


def layer(weights, x):
    return jax.numpy.tanh(x @ weights["w"])


@pytest.mark.parametrize("shardy", [True, False], ids=["shardy", "gspmd"])
@pytest.mark.parametrize(
    ("axes", "part"), [((None, "b"), (8, 6)), (("b", "a"), (4, 6)), ((("b", "a"),), (2, 12))]
)
def test_jit_with_shardings(load, axes, part, shardy):
    before = jax.config.jax_use_shardy_partitioner
    try:
        jax.config.update("jax_use_shardy_partitioner", shardy)
        model = load(layer, {"w": split(W, *axes)}, split(X, "a"), weights={"w": W})
    finally:
        jax.config.update("jax_use_shardy_partitioner", before)
    np.testing.assert_allclose(model.run(X), layer({"w": W}, X), atol=1e-5)
    ((_, weight),) = executables(model)[0]._weights
    for (index, buffer), device in zip(weight.buffer.shards, model.devices, strict=True):
        assert (buffer.shape, buffer.device) == (part, device)
        np.testing.assert_array_equal(buffer, W[index])


@pytest.mark.sampled(4)
@pytest.mark.parametrize("axis", ["a", "b", ("b", "a")])
@pytest.mark.parametrize("name", ["psum", "all_gather", "psum_scatter", "all_to_all", "ppermute"])
def test_collectives(load, name, axis):
    count = 2 ** len(axis)
    keywords = {
        "psum_scatter": {"tiled": True},
        "all_to_all": {"split_axis": 0, "concat_axis": 1, "tiled": True},
        "ppermute": {"perm": [(n, (n + 1) % count) for n in range(count)]},
    }.get(name, {})
    order = ("a", "b") if name == "ppermute" and count == 4 else axis

    def body(block):
        return getattr(jax.lax, name)(block[0, 0], order, **keywords)[None, None]

    x = floats(2, 2, 4, 3)
    model = load(per_device(body, P("a", "b"), P("a", "b")), split(x, "a", "b"))
    # The oracle is JAX's own collective over one mapped axis.
    groups = {"a": x.swapaxes(0, 1), "b": x, ("b", "a"): x.swapaxes(0, 1), ("a", "b"): x}[order]
    oracle = jax.vmap(jax.vmap(lambda v: getattr(jax.lax, name)(v, "i", **keywords), axis_name="i"))
    expected = oracle(groups.reshape(-1, count, 4, 3))
    expected = expected.reshape(2, 2, *expected.shape[2:])
    np.testing.assert_allclose(
        model.run(x), expected if groups is x else expected.swapaxes(0, 1), atol=1e-6
    )


def test_results_stay_split_and_are_donated_to_the_next_call(load):
    model = load(lambda x: x * 2, split(X, "a", "b"), donate=[0])
    (first,) = model.put(X)
    second = model(first)
    assert [shard.buffer.shape for shard in second.shards] == [(2, 4)] * 4
    np.testing.assert_array_equal(model.run(second), 4 * X)
    for used in (first, second):
        with pytest.raises(ArgumentError, match="donated"):
            model(used)


def test_any_kind_of_argument(four, load):
    other = load(lambda x: x, split(X, None, "a"))(X)
    model = load(lambda x, s: x * s, split(X, "a", "b"), np.float32(0))
    for value in (X.astype(">f4"), four.put(X), other, lambda index: X[index]):
        np.testing.assert_array_equal(model.run(value, 3), 3 * X)
    np.testing.assert_array_equal(load(lambda x: -x, X).run(other), -X)
    with pytest.raises(ArgumentError, match=r"must be float32\[4, 8\], not float32\[2, 8\]"):
        model.run(X[:2], 3)


def test_symbolic_sizes_and_uneven_results(load):
    shape = jax.export.symbolic_shape("2*n, 8")
    rows = jax.ShapeDtypeStruct(shape, np.float32, sharding=NamedSharding(MESH, P("a")))
    model = load(
        lambda w, x: layer(w, x)[1:, 1:], {"w": split(W, None, "b")}, rows, weights={"w": W}
    )
    for x in (X, floats(6, 8)):
        np.testing.assert_allclose(model.run(x), layer({"w": W}, x)[1:, 1:], atol=1e-5)


def test_a_replicated_program_takes_stacked_arrays(four):
    program = """
    module attributes {mhlo.num_replicas = 2 : i32} {
      func.func @main(%x: tensor<8xf32>) -> tensor<16xf32> {
        stablehlo.custom_call @f(%x) {has_side_effect = true} : (tensor<8xf32>) -> ()
        %all = "stablehlo.all_gather"(%x) {all_gather_dim = 0 : i64,
            replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>} : (tensor<8xf32>) -> tensor<16xf32>
        return %all : tensor<16xf32>
      }
    }"""
    seen = []
    executable = four.compile(program, devices=[3, 1], callbacks={"f": seen.append})
    (result,) = executable(X[:2])
    assert [shard.buffer.device.id for shard in result.shards] == [3, 1]
    np.testing.assert_array_equal(result, [X[:2].ravel()] * 2)
    assert sorted(map(tuple, seen)) == sorted(map(tuple, X[:2]))


def test_the_number_of_devices_must_fit(open_platform, four, load, tmp_path):
    assert (
        load(lambda x: -x, split(X, "a"), devices=four.devices[::-1]).devices == four.devices[::-1]
    )
    for devices, words in (([0, 1], "needs 4 devices, and 2"), ([0, 0, 1, 2], "must all differ")):
        with pytest.raises(ArgumentError, match=words):
            four.load(tmp_path / "m", devices=devices)
    with pytest.raises(ArgumentError, match="needs 1 devices"):
        four.compile(ADD, devices=[0, 1])
    ctx, one = open_platform(visible_devices=[0])
    if len(one.devices) == 1:  # the stand-in always has four
        with ctx, pytest.raises(CompileError, match=r"needs 4 devices.*cpu_device_count=4"):
            one.load(tmp_path / "m")


def test_callbacks_see_whole_arrays_once_or_each_devices_part(load):
    def body(part):
        export.tap("part", part)
        return jax.lax.psum(part, "b")

    def function(x):
        export.tap("whole", x)
        return export.host_call("negate", X[:, :4], per_device(body, P("a", "b"), P("a"))(x))

    whole, parts, failures = [], [], [KeyError("mine")]

    def negate(x):
        if failures:
            raise failures.pop()
        return -x

    callbacks = {"whole": whole.append, "part": parts.append, "negate": negate}
    model = load(function, split(X, "a", "b"), callbacks=callbacks)
    with pytest.raises(KeyError, match="mine"):
        model.run(X)
    whole.clear(), parts.clear()
    np.testing.assert_array_equal(model.run(X), -(X[:, :4] + X[:, 4:]))
    np.testing.assert_array_equal(whole, [X])
    assert sorted(part[0, 0] for part in parts) == sorted(X[::2, ::4].ravel())


def test_a_bundle(four, load, tmp_path):
    load(layer, {"w": split(W, "a", "b")}, X, weights={"w": W}).save(tmp_path / "b", weights=True)
    result = four.load(tmp_path / "b", trust_native=True).run(X)
    np.testing.assert_allclose(result, layer({"w": W}, X), atol=1e-5)


def test_the_passes_prepare_whole_weights_and_leave_split_ones(load):
    def function(weights, x):
        return x @ abs(weights["whole"]).T @ (weights["split"] * 2)

    weights = {"split": W, "whole": floats(8, 8)}
    shapes = {"split": split(W, None, "b"), "whole": split(weights["whole"])}
    model = load(function, shapes, split(X, "a"), weights=weights)
    np.testing.assert_allclose(model.run(X), function(weights, X), rtol=1e-4, atol=1e-3)
    (_, prepared), (_, untouched) = executables(model)[0]._weights
    assert np.asarray(prepared.buffer).min() >= 0
    np.testing.assert_array_equal(untouched.buffer.shards[0].buffer, W[:, :6])


def test_a_symbolic_model_snapshots_its_numpy_weights(load):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8"), X.dtype)
    weights = {"w": W.copy()}
    model = load(layer, {"w": split(W, None, "a")}, rows, weights=weights)
    weights["w"][:] = 0
    np.testing.assert_allclose(model.run(X), layer({"w": W}, X), atol=1e-5)
