from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ADD, floats, identity, lower

from pjrtctx import ArgumentError, CompileError, CompileOptions, TensorSpec

A, B = floats(2, 4)


@pytest.fixture(scope="module")
def add(platform):
    return platform.compile(ADD)


def test_buffers_and_arrays_mix(platform, add):
    for a in (A, platform.put(A)):
        for b in (B, platform.put(B)):
            np.testing.assert_array_equal(add(a, b)[0], A + B)
            np.testing.assert_array_equal(add.run(a, b)[0], A + B)
    assert add.inputs == tuple(TensorSpec(f"arg{n}", (4,), np.dtype("float32")) for n in (0, 1))


def test_bytecode_compiles(platform):
    import jax

    bytecode = jax.export.export(jax.jit(lambda a, b: a * b))(A, B).mlir_module_serialized
    np.testing.assert_array_equal(platform.compile(bytecode).run(A, B)[0], A * B)


def test_64_bits_survive(platform):
    value = np.array([2**53 + 1, -1])
    np.testing.assert_array_equal(platform.compile(identity("tensor<2xi64>")).run(value)[0], value)


def test_maximum_and_minimum_keep_nans(platform):
    import jax

    a, b = np.float32([[np.nan, 1, 2, np.nan], [1, np.nan, 3, np.nan]])
    program = lower(lambda a, b: (jax.lax.max(a, b), jax.lax.min(a, b), a.max()), a, b)
    expected = np.maximum(a, b), np.minimum(a, b), np.nan
    np.testing.assert_equal(platform.compile(program).run(a, b), expected)
    of_constants = lower(lambda: (jax.lax.max(a, b), jax.lax.min(a, b)))
    np.testing.assert_equal(platform.compile(of_constants).run(), expected[:2])


def test_a_program_may_take_and_return_nothing(platform):
    assert platform.compile("func.func @main() { return }").run() == ()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((A,), "takes 2 arguments"),
        ((A, B, A), "not 3"),
        ((A, B.astype(np.float64)), r"'arg1' must be float32\[4\], not float64\[4\]"),
        ((A[:3], B), r"'arg0' must be float32\[4\], not float32\[3\]"),
        ((A, [1.0] * 4), "not list"),
        ((A, None), "not NoneType"),
    ],
)
def test_wrong_arguments_are_named(platform, add, args, message):
    on_device = tuple(platform.put(a) if isinstance(a, np.ndarray) else a for a in args)
    for call, given in ((add, args), (add.run, args), (add, on_device)):
        with pytest.raises(ArgumentError, match=message):
            call(*given)
    np.testing.assert_array_equal(add.run(A, B)[0], A + B)


@pytest.mark.parametrize(
    ("type", "fitting", "unfitting"),
    [
        ("f32", [1.5, 3, float("inf")], [1e39, True, 1j, np.float64(1)]),
        ("i8", [-128, 127], [128, 1.0, True, np.int32(1)]),
        ("ui64", [2**64 - 1], [-1, 2**64]),
        ("i1", [True], [1]),
        ("complex<f32>", [1j, 2.0], [True]),
    ],
)
def test_a_python_scalar_takes_the_dtype_if_it_fits(platform, type, fitting, unfitting):
    executable = platform.compile(identity(f"tensor<{type}>"))
    assert [executable.run(value)[0].item() for value in fitting] == fitting
    for value in unfitting:
        with pytest.raises(ArgumentError, match="arg0"):
            executable.run(value)


def test_a_buffer_of_another_platform_is_refused(add, open_platform):
    ctx, other = open_platform()
    with ctx, pytest.raises(ArgumentError, match="of another platform"):
        add(other.put(A), B)


def test_each_device_runs_its_own_programs(open_platform):
    ctx, platform = open_platform(cpu_device_count=3)
    with ctx:
        for device in platform.devices:
            (result,) = platform.compile(ADD, device=device)(platform.put(A, device.id), B)
            assert result.device is device
            np.testing.assert_array_equal(result, A + B)
        for device in platform.devices[1:]:
            with pytest.raises(ArgumentError, match=f"is on {device}"):
                platform.compile(ADD)(platform.put(A, device), B)
        with pytest.raises(ArgumentError, match="not one of"):
            platform.put(A, 99)


def test_runs_chain_without_waiting(platform):
    x = np.eye(200, dtype=np.float32)
    step, state = platform.compile(lower(lambda s, x: s @ x + x, x, x)), platform.put(x)
    for _ in range(100):
        (state,) = step(state, x)
    np.testing.assert_array_equal(state, 101 * x)


def test_queued_runs_keep_their_own_numpy_arguments(platform):
    big = floats(300, 300)
    executable = platform.compile(lower(lambda m, x: ((m @ m).sum(), x + 0), big, A))
    results = [executable(big, A + n)[1] for n in range(40)]
    np.testing.assert_array_equal(results, [A + n for n in range(40)])


def test_threads_share_an_executable(add):
    def work(n):
        return all(np.array_equal(add.run(A + n, B * i)[0], A + n + B * i) for i in range(300))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


class TestDonation:
    @pytest.fixture(scope="class", params=["asked", "marked"])
    @classmethod
    def donating(cls, platform, request):
        if request.param == "asked":
            return platform.compile(ADD, donate=[0])
        return platform.compile(lower(lambda a, b: a + b, A, B, donate_argnums=0))

    def test_consumes_the_buffer(self, platform, donating):
        a, b = platform.put((A, B))
        np.testing.assert_array_equal(donating(a, b)[0], A + B)
        np.testing.assert_array_equal(b, B)
        with pytest.raises(ArgumentError, match=r"'(arg0|a)' was deleted, or donated"):
            donating(a, b)

    def test_never_consumes_numpy_data_or_earlier_results(self, platform, donating):
        source, buffer = A.copy(), platform.put(A)
        earlier = np.asarray(buffer)
        donating.run(source, B)
        donating.run(buffer, B)
        np.testing.assert_array_equal([source, earlier], [A, A])

    def test_refuses_one_buffer_twice(self, platform, donating):
        a = platform.put(A)
        with pytest.raises(ArgumentError, match="is donated, so the same Buffer"):
            donating(a, a)
        np.testing.assert_array_equal(a, A)
        np.testing.assert_array_equal(donating.run(A, A)[0], A + A)

    def test_a_refused_call_consumes_nothing(self, platform, donating):
        a = platform.put(A)
        with pytest.raises(ArgumentError):
            donating(a, B[:2])
        np.testing.assert_array_equal(a, A)

    def test_a_position_past_the_end(self, platform):
        with pytest.raises(ArgumentError, match="cannot donate argument 2"):
            platform.compile(ADD, donate=[2])


UNDEFINED_MESH = ADD.replace("f32>,", "f32> {sdy.sharding = #sdy.sharding<@absent, [{}]>},", 1)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("", "no function is named main"),
        ("func.func @main(", "expected"),
        (ADD.replace("add", "invented"), "invented"),
        (ADD.replace("4x", "?x"), "must be static"),
        (UNDEFINED_MESH, "absent"),
        ("func.func @main() { func.call @main() : () -> ()\n return }", "no recursion"),
        ("module {" * 500, "nested more than"),
        (identity("tensor<2xi7>"), "no NumPy array"),
        (identity("tensor<f32>").replace(">)", r'> loc("\FF"))', 1), "not UTF-8"),
        (r'module attributes {"a.\FF" = 1} {' + ADD + "}", "not UTF-8"),
        (b"not bytecode", "not StableHLO bytecode"),
        (b"ML\xefR\x0b", "truncated or damaged"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_bad_program_raises_and_spoils_nothing(platform, add, program, message):
    with pytest.raises(CompileError, match=message):
        platform.compile(program)
    np.testing.assert_array_equal(add.run(A, B)[0], A + B)


def test_an_unknown_override_keeps_the_plugins_words(platform):
    with pytest.raises(CompileError, match="xla_invented") as raised:
        platform.compile(ADD, options=CompileOptions(xla={"xla_invented": True}))
    assert raised.value.code == "INVALID_ARGUMENT"


@pytest.mark.parametrize("graphs", [True, False])
def test_the_highest_precision_matches_numpy(platform, graphs):
    m = floats(64, 64)
    options = CompileOptions(matmul_precision="highest", graphs=graphs)
    (product,) = platform.compile(lower(lambda m: m @ m, m), options=options).run(m)
    np.testing.assert_allclose(product, m @ m, atol=1e-4)
