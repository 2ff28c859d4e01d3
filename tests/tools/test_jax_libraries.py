"""Models from Flax NNX, Flax Linen and Equinox, exported with one call and run without them."""

import jax
import numpy as np
import pytest
from support import python

from pjrtctx import export, read_arrays, write_arrays

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

IDS = np.int32([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])
SPEC = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, length"), np.int32)


def nnx_model():
    from flax import nnx

    class Encoder(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(10, 16, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
            self.layers = nnx.List([nnx.Linear(16, 16, rngs=rngs) for _ in range(2)])
            self.norm, self.dropout = nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, ids):
            x = self.attention(self.embed(ids))
            for layer in self.layers:
                x = self.dropout(nnx.gelu(layer(x)))
            return self.norm(x)

    (model := Encoder(nnx.Rngs(0))).eval()
    return (lambda model, input_ids: model(input_ids)), model, "layers.1.kernel"


def nnx_state():
    from flax import nnx

    graph, state = nnx.split(nnx_model()[1])
    return (lambda model, input_ids: nnx.merge(graph, model)(input_ids)), state, "layers.1.kernel"


def linen_model():
    from flax import linen

    module = linen.Sequential([linen.Embed(10, 16), linen.Dense(16), linen.LayerNorm()])
    variables = module.init(jax.random.key(0), IDS)
    name = "params.layers_1.kernel"
    return (lambda model, input_ids: module.apply(model, input_ids)), variables, name


def equinox_model():
    import equinox

    key = jax.random.key(0)
    layers = [equinox.nn.Embedding(10, 16, key=key), equinox.nn.MLP(16, 4, 32, 2, key=key)]

    def apply(model, input_ids):
        return jax.vmap(jax.vmap(lambda id: model[1](model[0](id))))(input_ids)

    return apply, layers, "1.layers.0.weight"


def equinox_partition():
    import equinox

    apply, model, name = equinox_model()
    arrays, rest = equinox.partition(model, equinox.is_array)
    return (lambda model, input_ids: apply(equinox.combine(model, rest), input_ids)), arrays, name


MODELS = [nnx_model, nnx_state, linen_model, equinox_model, equinox_partition]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("make", MODELS)
def test_one_file_with_the_weights(tmp_path, make):
    function, model, _ = make()
    export.save(function, tmp_path / "m.pjrtx", model, input_ids=SPEC, weights="model")
    np.savez(tmp_path / "case.npz", ids=IDS, expected=function(model, IDS))
    code = """
        import sys, numpy as np, pjrtctx
        case = np.load(sys.argv[2])
        result = pjrtctx.Context().platform("cpu").load(sys.argv[1]).run(input_ids=case["ids"])
        np.testing.assert_allclose(result, case["expected"], atol=1e-5)
        print({"flax", "equinox"} & sys.modules.keys())
    """
    assert python(code, tmp_path / "m.pjrtx", tmp_path / "case.npz").stdout.strip() == "set()"


@pytest.mark.parametrize("make", MODELS)
def test_a_checkpoint_binds_by_key_paths(cpu, tmp_path, make):
    function, model, name = make()
    export.save(function, tmp_path / "m", model, SPEC)
    write_arrays(tmp_path / "w.safetensors", model)
    assert name in read_arrays(tmp_path / "w.safetensors")
    for weights in (tmp_path / "w.safetensors", model):
        result = cpu.load(tmp_path / "m", weights=weights).run(input_ids=IDS)
        np.testing.assert_allclose(result, function(model, IDS), atol=1e-5)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("make", [linen_model, equinox_partition])
def test_optax_steps_match_jaxs(cpu, tmp_path, make):
    import optax

    (function, params, _), optimizer = make(), optax.adamw(0.01)

    def step(params, moments, ids):
        loss, gradients = jax.value_and_grad(lambda p: (function(p, ids) - 1).var())(params)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, loss

    ours = theirs = params, optimizer.init(params)
    export.save(jax.jit(step, donate_argnums=(0, 1)), tmp_path / "m", *ours, SPEC)
    model = cpu.load(tmp_path / "m")
    for ids in np.array_split(np.tile(IDS, (7, 1)), [4, 8, 11]) * 2:  # the last batches are short
        (*ours, actual), (*theirs, expected) = model(*ours, ids), step(*theirs, ids)
        np.testing.assert_allclose(actual, expected, rtol=1e-3)
    assert len(model._runner.programs()) <= 3


@pytest.mark.sampled(2)
@pytest.mark.parametrize("make", MODELS)
def test_one_program_serves_every_size_within_the_buckets(cpu, tmp_path, monkeypatch, make):
    monkeypatch.setenv("PJRTCTX_POISON_PADDING", "all")
    function, weights, _ = make()
    export.save(function, tmp_path / "m", weights, SPEC, weights="model")
    model = cpu.load(tmp_path / "m", buckets={"batch": [2], "length": [5]})
    for ids in (IDS[:1, :1], IDS, IDS[:, :3], IDS[:1]):
        np.testing.assert_allclose(model.run(ids), function(weights, ids), atol=1e-5)
    assert len(model._runner.programs()) == 1
