"""An array on a device. Each driver derives its own kind from this one."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from pjrtctx._drivers import dlpack
from pjrtctx._drivers.device import Device
from pjrtctx._types.dtypes import Array, DType
from pjrtctx._types.errors import ArgumentError, ExchangeError, PlatformUnavailable
from pjrtctx._types.spec import describe


class Shard(NamedTuple):
    """One device's part of an array: `whole[index]`, padded if the split is uneven."""

    index: tuple[slice, ...]  # type: ignore[assignment]
    buffer: "Buffer"


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[["Buffer", Any], Any]:
    def method(buffer: "Buffer", other: Any) -> Any:
        return compare(
            buffer._download(), np.asarray(other) if isinstance(other, Buffer) else other
        )

    return method


class Buffer(ABC):
    """An immutable array on a device, which may still be being computed.

    `np.asarray(buffer)` copies it to the host, and DLPack shares it. Comparing, converting or
    formatting a Buffer waits for it, and gives what the NumPy array of its values would give.
    Unlike an array, a Buffer is hashable, by identity.

    Attributes:
        shape: The size of each axis.
        dtype: The NumPy dtype of its elements.
        device: The device that holds it.
    """

    _is_split = False  # over several devices, though this process may have only one part

    __slots__ = ()

    shape: tuple[int, ...]
    dtype: DType
    device: Device
    _deleted: bool

    @abstractmethod
    def is_ready(self) -> bool:
        """Returns whether the contents exist, so that `wait` would return or raise at once."""

    @abstractmethod
    def wait(self) -> Self:
        """Blocks until the contents exist, and returns the Buffer itself.

        Raises:
            ExecutionError: The run that makes the contents failed.
        """

    @abstractmethod
    def delete(self) -> None:
        """Frees the memory as soon as no run or DLPack consumer needs it. Later use raises."""

    @abstractmethod
    def _download(self) -> Array:
        """Waits, and returns a writable, row-major copy."""

    @abstractmethod
    def _pin(self) -> int:
        """Waits, and returns an address that survives deletion, donation and close."""

    @abstractmethod
    def _unpin(self) -> None: ...

    def _compact(self) -> "Buffer":
        """Returns a Buffer with these values that has no padding."""
        return self

    @property
    def shards(self) -> tuple[Shard, ...]:
        """The parts that this process holds, each as an `index` into the whole and a `buffer`."""
        return (Shard(tuple(slice(0, size) for size in self.shape), self),)

    def item(self) -> Any:
        """Waits, and returns the only element as a Python scalar.

        Raises:
            ArgumentError: The Buffer does not have exactly one element.
        """
        if any(size != 1 for size in self.shape):
            raise ArgumentError(f"{self!r} is not a single element; use np.asarray(buffer)")
        return self._download().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        return operator.index(self._download())

    def __format__(self, format_spec: str) -> str:
        if not format_spec:
            return str(self)
        array = self._download()
        return format(array if array.ndim else array.item(), format_spec)  # also for bfloat16

    def __str__(self) -> str:
        try:
            return str(self._download())
        except (ArgumentError, PlatformUnavailable):  # its values are gone, or are not all here
            return repr(self)

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __hash__ = object.__hash__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ArgumentError("reading a Buffer makes a copy; np.from_dlpack gives a view")
        array = self._download()
        return array if dtype is None else array.astype(dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        if self.device._dlpack is None:
            raise ExchangeError(f"DLPack cannot describe {self.device}; use np.asarray(buffer)")
        return self.device._dlpack

    def __dlpack__(
        self,
        *,
        stream: Any = None,  # unused: the contents are complete before they are shared
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        versioned = max_version is not None and max_version[0] >= 1
        wanted = self.__dlpack_device__() if dl_device is None else tuple(dl_device)
        if wanted == self.device._dlpack and not copy:
            return dlpack.share(self, self.device._dlpack, versioned)
        if wanted == dlpack.HOST and copy is not False:
            return dlpack.give(self._download(), versioned)
        raise ExchangeError(f"{self!r} can be shared where it is, or copied to the host")

    def __repr__(self) -> str:
        return f"Buffer({describe(self.shape, self.dtype)} on {self.device})"
