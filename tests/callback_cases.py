"""Callback tests that need no device code, so they also run over the stand-in CUDA driver."""

import contextvars
import gc
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import floats

from pjrtctx import ExecutionError
from pjrtctx._types.dtypes import BY_DTYPE, ELEMENT_TYPES

X = floats(2, 3)


def mlir_type(array):
    return f"tensor<{''.join(f'{n}x' for n in array.shape)}{BY_DTYPE[array.dtype].mlir}>"


def calling(operands, results, effect="true"):
    """A program that passes its arguments to @f, and returns its results."""
    takes, gives = (", ".join(map(mlir_type, arrays)) for arrays in (operands, results))
    args, names = (
        ", ".join(f"%{c}{n}" for n in range(len(a))) for c, a in (("a", operands), ("r", results))
    )
    parameters = ", ".join(f"%a{n}: {mlir_type(array)}" for n, array in enumerate(operands))
    return f"""
    func.func @main({parameters}) -> ({gives}) {{
      {names and names + " ="} stablehlo.custom_call @f({args}) {{has_side_effect = {effect}}}
          : ({takes}) -> ({gives})
      return {names and f"{names} : {gives}"}
    }}"""


def echo(platform, arrays, effect="true"):
    seen = []
    callbacks = {"f": lambda *operands: seen.extend(operands) or operands[::-1]}
    executable = platform.compile(calling(arrays, arrays[::-1], effect), callbacks=callbacks)
    results = executable.run(*arrays)
    for array, operand, result in zip(arrays, seen, results[::-1], strict=True):
        np.testing.assert_array_equal(operand, array, strict=True)
        np.testing.assert_array_equal(result, array, strict=True)


@pytest.mark.parametrize("effect", ["true", "false"])
def test_every_dtype_of_whole_bytes(platform, effect):
    values = np.array([[1, 2, 4], [8, 1, 2]])
    echo(platform, [values.astype(t.dtype) for t in ELEMENT_TYPES if t.bits >= 8], effect)


@pytest.mark.parametrize("shapes", [[], [()], [(0, 3), (2,)], [(n,) for n in range(40)]])
def test_any_number_and_shape_of_arrays(platform, shapes):
    echo(platform, [floats(*shape, seed=n) for n, shape in enumerate(shapes)])


def test_arrays_larger_than_the_staging_memory(platform):
    echo(platform, [X, floats(5_000_001), X + 1, floats(2**21)])


def test_operands_may_be_kept(platform):
    kept = []
    executable = platform.compile(calling([X], []), callbacks={"f": kept.append})
    for n in range(5):
        executable(X + n)
    np.testing.assert_array_equal(kept, [X + n for n in range(5)])


def test_python_keeps_its_subnormal_numbers(platform):
    tiny = np.float32([1e-40])
    executable = platform.compile(calling([tiny], [tiny]), callbacks={"f": lambda x: x * 2})
    assert executable.run(tiny)[0] == tiny * 2 != 0


def test_side_effects_keep_program_order(platform):
    calls = "".join(
        f"stablehlo.custom_call @f{n}() {{has_side_effect = true}} : () -> ()\n" for n in range(30)
    )
    seen = []
    callbacks = {f"f{n}": lambda n=n: seen.append(n) for n in range(30)}
    executable = platform.compile(f"func.func @main() {{ {calls} return }}", callbacks=callbacks)
    for _ in range(20):
        executable()
    assert seen == list(range(30)) * 20


def test_executables_keep_their_own_functions_and_free_them(platform):
    program, functions = calling([X], [X]), [lambda x: x + 1, lambda x: x * 2]
    executables = [platform.compile(program, callbacks={"f": each}) for each in functions]
    np.testing.assert_array_equal([each.run(X)[0] for each in executables], [X + 1, X * 2])
    references = list(map(weakref.ref, functions))
    del functions, executables[0]
    gc.collect()
    assert [reference() is None for reference in references] == [True, False]


def test_an_exception_reaches_the_caller_and_the_next_run_is_clean(platform):
    failure = KeyError("mine")

    def picky(x):
        if x[0, 0] > 100:
            raise failure
        return x

    executable = platform.compile(calling([X], [X]), callbacks={"f": picky})
    for call in (executable, executable.run):
        with pytest.raises(KeyError) as raised:
            call(X + 200)
        assert raised.value is failure
        assert traceback.extract_tb(failure.__traceback__)[-1].name == "picky"
        np.testing.assert_array_equal(call(X)[0], X)


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        (X.astype(np.float64), r"float32\[2, 3\], not float64\[2, 3\]"),
        (X.T, r"not float32\[3, 2\]"),
        (None, "not NoneType"),
        ((X, X), "1 arrays, not 2"),
    ],
)
def test_a_wrong_result_names_the_callback(platform, returned, words):
    executable = platform.compile(calling([], [X]), callbacks={"f": lambda: returned})
    with pytest.raises(ExecutionError, match=f"callback 'f' .*{words}"):
        executable()


def test_each_thread_gets_its_own_context_and_exception(platform):
    caller = contextvars.ContextVar("caller")

    def add_caller(x):
        if caller.get() % 3 == 0:
            raise ValueError(caller.get())
        return np.asfortranarray(x + caller.get())

    executable = platform.compile(calling([X], [X]), callbacks={"f": add_caller})

    def work(n):
        caller.set(n)
        try:
            return np.array_equal(executable.run(X)[0], X + n) and n % 3 != 0
        except ValueError as error:
            return error.args == (n,)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(300)))
    assert work(1)
