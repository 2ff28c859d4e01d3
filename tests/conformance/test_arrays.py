import copy
import gc
import operator
from collections import namedtuple

import numpy as np
import pytest
from support import floats, identity, lower

from pjrtctx import ArgumentError, Buffer
from pjrtctx._types.dtypes import ELEMENT_TYPES

every_type = pytest.mark.parametrize("element", ELEMENT_TYPES, ids=lambda t: t.dtype.name)


def sample(dtype, length):
    return np.array([1, 0, 1, 1, 0, 0, 1][:length]).astype(dtype) if length else np.zeros(0, dtype)


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


@every_type
def test_every_dtype_makes_the_round_trip(platform, element):
    for length in (0, 1, 4, 5):
        array = sample(element.dtype, length)
        assert_same(np.asarray(platform.put(array)), array)


@pytest.mark.sampled(3)
@every_type
def test_every_value_of_a_narrow_dtype_passes_through_a_program(platform, element):
    narrow = element.bits <= 8 and element.dtype != np.bool_
    array = np.arange(2**element.bits, dtype=np.uint8).view(element.dtype) if narrow else None
    array = sample(element.dtype, 5) if array is None else array[1:]
    (result,) = platform.compile(identity(f"tensor<{len(array)}x{element.mlir}>")).run(array)
    assert result.dtype == element.dtype
    np.testing.assert_array_equal(result.astype(np.complex128), array.astype(np.complex128))


def test_the_device_sees_the_values_of_four_bit_integers(platform):
    array = np.array([-8, -1, 0, 3, 7]).astype("int4")
    widen = lower(lambda x: x.astype(np.int32), array)
    assert platform.compile(widen).run(array)[0].tolist() == [-8, -1, 0, 3, 7]


@pytest.mark.parametrize("offset", [0, 4])
@pytest.mark.parametrize("count", [16, 2**20])
def test_uploads_are_snapshots(platform, offset, count):
    memory = np.zeros(4 * count + 128, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    array = memory[start : start + 4 * count].view(np.float32)
    executable = platform.compile(identity(f"tensor<{count}xf32>"))
    buffers = [platform.put(array), *executable(array), *executable(array)]
    array[:] = 1
    assert not any(np.asarray(buffer).any() for buffer in buffers)


BASE = floats(4, 6)
AWKWARD = {
    "transposed": BASE.T,
    "reversed": BASE[::-1, ::-2],
    "broadcast": np.broadcast_to(BASE[0], (4, 6)),
    "unaligned": np.frombuffer(b"\0" + BASE.tobytes(), np.float32, offset=1),
    "read-only": np.frombuffer(BASE.tobytes(), np.float32),
    "big-endian": BASE.astype(">f4"),
    "empty": BASE[:0],
    "rank 0": BASE[1, 2, ...],
    "scalar": BASE[1, 2],
}


@pytest.mark.parametrize("name", AWKWARD)
def test_any_memory_layout_gives_the_right_values(platform, name):
    array = AWKWARD[name]
    expected = np.array(array, np.float32, order="C")
    assert_same(np.asarray(platform.put(array)), expected)
    assert_same(platform.compile(lower(lambda x: -x, expected)).run(array)[0], -expected)


@pytest.mark.parametrize("mode", ["auto", "{0,1}"])
def test_results_are_row_major_whatever_the_program_asks(platform, mode):
    program = f"""
    func.func @main(%x: tensor<4x6xf32>) -> (tensor<6x4xf32> {{mhlo.layout_mode = "{mode}"}}) {{
      %t = stablehlo.transpose %x, dims = [1, 0] : (tensor<4x6xf32>) -> tensor<6x4xf32>
      return %t : tensor<6x4xf32>
    }}"""
    assert_same(platform.compile(program).run(BASE)[0], BASE.T)


def test_results_are_writable_and_alias_nothing(platform):
    executable, buffer = platform.compile(identity("tensor<4x6xf32>")), platform.put(BASE)
    for result in (*executable.run(BASE), *executable.run(buffer), np.asarray(buffer)):
        assert not np.shares_memory(result, BASE)
        result[:] = 0
    assert_same(np.asarray(buffer), BASE)


def test_put_keeps_structure(platform):
    Pair = namedtuple("Pair", "left right")
    tree = platform.put({"a": [BASE, None], "b": Pair(np.int8(3), (2.5,))})
    assert isinstance(tree["a"][0], Buffer)
    assert tree["a"][1] is None
    assert (tree["b"].left.item(), tree["b"].right[0].item()) == (3, 2.5)


@pytest.mark.parametrize(
    "value",
    ["text", np.array(["a"]), np.array([None]), np.ma.array([1.0]), np.longdouble(1), 2**70],
)
def test_put_refuses_what_is_no_array(platform, value):
    with pytest.raises(ArgumentError):
        platform.put(value)


def test_a_buffer_describes_itself(platform):
    buffer = platform.put(BASE)
    assert (buffer.shape, buffer.dtype, buffer.device) == ((4, 6), np.float32, platform.devices[0])
    assert buffer.wait().is_ready()
    with pytest.raises(ArgumentError, match="single element"):
        buffer.item()
    with pytest.raises(TypeError):
        copy.copy(buffer)


def test_a_deleted_buffer_raises(platform):
    buffer = platform.put(BASE)
    buffer.delete()
    buffer.delete()
    for use in (np.asarray, type(buffer).wait, platform.compile(identity("tensor<4x6xf32>"))):
        with pytest.raises(ArgumentError, match="deleted"):
            use(buffer)


def test_dlpack_to_numpy(platform):
    array = np.from_dlpack(platform.put(BASE), device="cpu")
    gc.collect()
    assert_same(array, BASE)


def test_a_dlpack_view_outlives_its_buffer_and_context(open_platform):
    ctx, platform = open_platform()
    buffer = platform.put(BASE)
    view = np.from_dlpack(buffer, device="cpu")
    (negated,) = platform.compile(lower(lambda x: -x, BASE), donate=[0]).run(buffer)
    ctx.close()
    del ctx, platform, buffer
    gc.collect()
    assert_same(view, BASE)
    assert_same(negated, -BASE)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "bool", "float8_e4m3fn"])
def test_dlpack_with_jax(platform, dtype):
    import jax

    class OnlyDlpack:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    array = (BASE * 3).astype(dtype)
    buffer = platform.put(OnlyDlpack(jax.device_put(array)))
    assert_same(np.asarray(buffer), array)
    if platform.target == "cpu":  # the oracle has no other backend
        assert_same(np.asarray(jax.dlpack.from_dlpack(buffer)), array)


def test_a_strided_dlpack_producer(platform):
    class Producer:
        __dlpack__ = BASE[::2, ::-1].__dlpack__
        __dlpack_device__ = BASE.__dlpack_device__

    assert_same(np.asarray(platform.put(Producer())), BASE[::2, ::-1])


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_a_buffer_compares_as_its_array_does(platform, name):
    compare = getattr(operator, name)
    for array in (np.array(3, np.int32), np.float32([2, 3, np.nan]), np.array(3, "bfloat16")):
        buffer = platform.put(array)
        for other in (3, 2.5, np.int32(3), np.int32([3, 4, 2])):
            assert_same(compare(buffer, other), compare(array, other))
            assert_same(compare(other, buffer), compare(other, array))
        assert_same(compare(buffer, buffer), compare(array, array))


def test_a_buffer_converts_and_formats_as_its_array_does(platform):
    token, loss, narrow = platform.put((np.int32(2), np.float32(0.5), np.array(0.5, "bfloat16")))
    assert f"{loss:.3f} {narrow:.3f} {token:03d} {loss}" == "0.500 0.500 002 0.5"
    assert ("abc"[token], complex(loss), str(platform.put(np.arange(2)))) == ("c", 0.5, "[0 1]")
    assert {token: 1, loss: 2}[loss] == 2
    with pytest.raises(TypeError):
        operator.index(loss)
    loss.delete()
    assert str(loss) == repr(loss)
