"""An array on a device. Each driver derives its own kind from this one."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

from pjrtctx._drivers import dlpack
from pjrtctx._drivers.device import Device
from pjrtctx._dtypes import Array, DType
from pjrtctx._errors import ArgumentError, ExchangeError
from pjrtctx._spec import describe


class Shard(NamedTuple):
    """One device's part of an array: `whole[index]`, padded if the split is uneven."""

    index: tuple[slice, ...]  # type: ignore[assignment]
    buffer: "Buffer"


class Buffer(ABC):
    """An immutable array on a device, which may still be being computed."""

    _is_split = False  # over several devices, though this process may have only one part

    __slots__ = ()

    shape: tuple[int, ...]
    dtype: DType
    device: Device
    _deleted: bool

    @abstractmethod
    def is_ready(self) -> bool:
        """Whether `wait` would return or raise at once."""

    @abstractmethod
    def wait(self) -> Self:
        """Blocks until the contents exist, and raises if the run that makes them failed."""

    @abstractmethod
    def delete(self) -> None:
        """Frees the memory as soon as no run or DLPack consumer needs it."""

    @abstractmethod
    def _download(self) -> Array:
        """Waits, and returns a writable, row-major copy."""

    @abstractmethod
    def _pin(self) -> int:
        """Waits, and returns an address that survives deletion, donation and close."""

    @abstractmethod
    def _unpin(self) -> None: ...

    @property
    def shards(self) -> tuple[Shard, ...]:
        """The parts of it that this process has."""
        return (Shard(tuple(slice(0, size) for size in self.shape), self),)

    def item(self) -> Any:
        """The only element, as a Python scalar."""
        if any(size != 1 for size in self.shape):
            raise ArgumentError(f"{self!r} is not a single element; use np.asarray(buffer)")
        return self._download().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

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
