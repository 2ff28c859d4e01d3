"""Turns what a caller passed into what a launcher takes, or says what is wrong with it."""

import cmath
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np

from pjrtctx._drivers import dlpack
from pjrtctx._drivers.buffer import Buffer
from pjrtctx._drivers.device import Device
from pjrtctx._types.dtypes import BY_DTYPE, Array, DType
from pjrtctx._types.errors import ArgumentError
from pjrtctx._types.spec import ANY_RANK, Shape, TensorSpec, describe

SCALARS = (bool, int, float, complex)


def host_array(value: Any, what: str) -> Array:
    """`value` as a driver uploads it: row-major, aligned, in native byte order; never cast."""
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise ArgumentError(f"{what} is a masked array, whose mask would be lost; use .filled()")
    if type(value).__name__ == "PRNGKeyArray":
        raise ArgumentError(f"{what} is a random key; pass jax.random.key_data(key)")
    if isinstance(value, (np.ndarray, np.generic, Buffer, *SCALARS)):
        array = np.asarray(value)
    elif hasattr(value, "__dlpack__"):
        array = _foreign_array(value, what)
    else:
        raise ArgumentError(
            f"{what} must be a Buffer, a NumPy array, a DLPack producer or a scalar, "
            f"not {type(value).__name__}"
        )
    element = BY_DTYPE.get(array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
    if element is None:
        raise ArgumentError(f"{what} has the dtype {array.dtype}, which PJRT lacks")
    if array.dtype != element.dtype or not (array.flags.c_contiguous and array.flags.aligned):
        array = array.astype(element.dtype, order="C")
    return array.view(element.dtype)  # launchers know a dtype by its identity


def _foreign_array(producer: Any, what: str) -> Array:
    # JAX's own conversion covers the dtypes and shardings that DLPack does not.
    if hasattr(producer, "addressable_shards") and not producer.is_deleted():
        return np.asarray(producer)
    try:
        return dlpack.view(producer)
    except ArgumentError as error:
        raise type(error)(f"{what}: {error}") from error.__cause__


def convert(value: Any, spec: TensorSpec, device: Device) -> Buffer | Array:
    """`value` as the input that `spec` describes. A symbolic size matches any."""
    value = checked(value, spec, device)
    return value._compact() if isinstance(value, Buffer) else value


def checked(value: Any, spec: TensorSpec, device: Device) -> Buffer | Array:
    """Does what `convert` does, but leaves a Buffer its padding."""
    is_plain = type(value) is np.ndarray and value.dtype is spec.dtype and value.flags.carray
    if is_plain and fits(value.shape, spec.shape):
        return value  # type: ignore[no-any-return]
    what = f"argument {spec.name!r}"
    if not isinstance(value, Buffer):
        value = taken_on_device(value, device)
    if not isinstance(value, Buffer) or value._is_split:
        return on_host(value, spec, what)
    check_buffer(value, what, device)
    _check_type(value, spec, what)
    return value


def taken_on_device(value: Any, device: Device) -> Any:
    """Returns a snapshot of another library's tensor that is on `device`, and otherwise `value`."""
    if isinstance(value, np.ndarray | Buffer) or not hasattr(value, "__dlpack__"):
        return value
    copy = device._client.copy_in(value, device)
    return value if copy is None else copy


def on_host(value: Any, spec: TensorSpec, what: str) -> Array:
    # np.float64 is a float too, but has a dtype of its own.
    array = _scalar(value, spec.dtype, what) if type(value) in SCALARS else host_array(value, what)
    _check_type(array, spec, what)
    return array


def _check_type(value: Buffer | Array, spec: TensorSpec, what: str) -> None:
    if value.dtype != spec.dtype or not fits(value.shape, spec.shape):
        remedy = "; nothing is cast for you, so use .astype" if value.dtype != spec.dtype else ""
        raise ArgumentError(
            f"{what} must be {describe(spec.shape, spec.dtype)}, "
            f"not {describe(value.shape, value.dtype)}{remedy}"
        )


@lru_cache(256)  # since a decoder asks the same for each of its caches
def fits(shape: tuple[int, ...], declared: Shape) -> bool:
    if declared == ANY_RANK:
        return True
    return len(shape) == len(declared) and all(
        size == wanted or isinstance(wanted, str)
        for size, wanted in zip(shape, declared, strict=True)
    )


def check_buffer(buffer: Buffer, what: str, device: Device) -> None:
    if buffer.device is not device:
        foreign = " of another platform" if buffer.device._client is not device._client else ""
        raise ArgumentError(
            f"{what} is on {buffer.device}{foreign}, and the program runs on {device}; "
            "copy it with platform.put(buffer, device)"
        )
    if buffer._deleted:
        raise ArgumentError(f"{what} was deleted, or donated to an earlier run")


def _scalar(value: Any, dtype: DType, what: str) -> Array:
    if not _holds(dtype, value):
        raise ArgumentError(f"{what} must be {dtype}, which cannot hold {value!r:.40}")
    return np.array(value if _is_integral(dtype) else value * 1.0, dtype)


def _is_integral(dtype: DType) -> bool:
    return BY_DTYPE[dtype].pjrt[0] in "PSU"


def _holds(dtype: DType, value: Any) -> bool:
    if dtype == np.bool_ or type(value) is bool:
        return dtype == np.bool_ and type(value) is bool
    if _is_integral(dtype):
        limits = ml_dtypes.iinfo(dtype)
        return type(value) is int and int(limits.min) <= value <= int(limits.max)
    if type(value) is complex and dtype.kind != "c":
        return False
    if type(value) is int or cmath.isfinite(value):
        limits = ml_dtypes.finfo(dtype)
        return all(
            float(limits.min) <= part <= float(limits.max)
            for part in ((value.real, value.imag) if type(value) is complex else (value,))
        )
    # Some small floats have no infinity, or no NaN.
    return np.array_equal(np.array(value, dtype).astype(complex), value, equal_nan=True)
