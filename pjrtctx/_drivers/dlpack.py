"""DLPack in both directions. NumPy's own support leaves out bfloat16 and the float8 types."""

from typing import Any, NamedTuple, Protocol

from pjrtctx._drivers import _native
from pjrtctx._types.dtypes import BY_DTYPE, ELEMENT_TYPES, Array, DType
from pjrtctx._types.errors import Error, ExchangeError

CPU, CUDA, CUDA_HOST, ROCM, ROCM_HOST = 1, 2, 3, 10, 11
HOST = (CPU, 0)
ALIGNMENT = 16  # that XLA needs of another library's memory

_HOST_TYPES = (CPU, CUDA_HOST, ROCM_HOST)
_DTYPES = {(t.dlpack_code, t.bits): t.dtype for t in ELEMENT_TYPES if t.dlpack_code is not None}


class _Pinnable(Protocol):
    shape: tuple[int, ...]
    dtype: DType

    def _pin(self) -> int: ...
    def _unpin(self) -> None: ...


class _Lease:
    """Lives as long as the consumer's array. Made after the buffer is pinned."""

    def __init__(self, buffer: _Pinnable) -> None:
        self._buffer, self.shape, self.dtype = buffer, buffer.shape, buffer.dtype

    def __del__(self) -> None:
        self._buffer._unpin()


class Loan(NamedTuple):
    """A producer's row-major tensor on a device, which stays there while `capsule` lives."""

    capsule: object
    address: int
    shape: tuple[int, ...]
    dtype: DType


def share(buffer: _Pinnable, device: tuple[int, int], versioned: bool) -> object:
    """A capsule over the buffer's own memory, read-only where the protocol can say so."""
    _element(buffer.dtype)  # which may raise, and must do so before the buffer is pinned
    address = buffer._pin()
    return lend(_Lease(buffer), address, device, versioned)


def lend(owner: Any, address: int, device: tuple[int, int], versioned: bool) -> object:
    """A capsule over row-major memory. It keeps `owner`, which has the shape and the dtype."""
    element = _element(owner.dtype)
    return _native.dlpack_export(owner, address, device, element, owner.shape, versioned, False)


def give(array: Array, versioned: bool) -> object:
    """A capsule that owns a row-major array."""
    element, address = _element(array.dtype), array.ctypes.data
    return _native.dlpack_export(array, address, HOST, element, array.shape, versioned, True)


def view(producer: Any) -> Array:
    """A producer's tensor on the host. One on an accelerator is asked for a copy."""
    try:
        if producer.__dlpack_device__()[0] in _HOST_TYPES:
            capsule = _capsule(producer)
        else:
            capsule = producer.__dlpack__(max_version=(1, 1), dl_device=HOST, copy=True)
        return _native.dlpack_import(capsule, _HOST_TYPES, _DTYPES)
    except Error:
        raise
    except Exception as error:
        name = type(producer).__name__
        raise ExchangeError(f"the {name} cannot be read through DLPack: {error}") from error


def borrow(producer: Any, device: tuple[int, int], stream: int) -> Loan | None:
    """Has `stream` wait for a producer's tensor. Returns None unless it can be read in place."""
    try:
        if tuple(producer.__dlpack_device__()) != device:
            return None
        capsule = _capsule(producer, stream=stream)
        layout = _native.dlpack_import(capsule, device[:1], _DTYPES)  # the host must never read it
    except Exception:  # `view` tries again, and says what is wrong
        return None
    loan = Loan(capsule, layout.ctypes.data, layout.shape, layout.dtype)
    return loan if layout.flags.c_contiguous and layout.size else None


def _capsule(producer: Any, **stream: int) -> object:
    try:
        return producer.__dlpack__(max_version=(1, 1), **stream)
    except TypeError:  # the protocol's way to find a producer from before version 1
        return producer.__dlpack__(**stream)


def _element(dtype: DType) -> tuple[int, int]:
    element = BY_DTYPE[dtype]
    if element.dlpack_code is None:
        raise ExchangeError(f"{dtype} is packed on the device; use np.asarray(buffer)")
    return element.dlpack_code, element.bits
