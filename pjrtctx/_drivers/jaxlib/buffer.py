"""An array of jaxlib's, as a Buffer."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar

from pjrtctx._drivers.buffer import Buffer
from pjrtctx._drivers.device import Device
from pjrtctx._drivers.jaxlib import internals
from pjrtctx._drivers.jaxlib.internals import RawArray
from pjrtctx._types.dtypes import Array, DType
from pjrtctx._types.errors import ArgumentError, Error, ExecutionError

if TYPE_CHECKING:
    from pjrtctx._drivers.jaxlib.driver import JaxlibClient

T = TypeVar("T")


def translated(failure: Exception, kind: type[Error]) -> Error:
    return kind(str(failure), str(failure).partition(":")[0])


@contextmanager
def raising(kind: type[Error]) -> Iterator[None]:
    """Launches, waits and downloads use `translated` directly, which is quicker."""
    try:
        yield
    except internals.Failure as failure:
        raise translated(failure, kind) from None


def is_over(result: RawArray) -> bool:
    try:
        return bool(result.is_ready())
    except (internals.Failure, RuntimeError):
        return True


class JaxlibBuffer(Buffer):
    _deleted = False
    _pins = 0  # uses that need the memory: it is neither freed nor donated
    _holders: "weakref.WeakSet[object] | None" = None  # what binds it as a weight

    def __init__(
        self, client: "JaxlibClient", raw: RawArray, shape: Any, dtype: DType, device: Device
    ) -> None:
        self._client, self._raw = client, raw
        self.shape, self.dtype, self.device = shape, dtype, device
        client.own(self)

    def _bind(self, holder: object) -> None:
        with self._client.lock:
            self._holders = self._holders or weakref.WeakSet()
            self._holders.add(holder)

    def _use(self, action: Callable[[RawArray], T]) -> T:
        with self._client.in_use():
            self._hold()
            try:
                return action(self._raw)
            finally:
                self._unpin()

    def _hold(self) -> None:
        with self._client.lock:
            if self._deleted:
                raise ArgumentError(f"{self!r} was deleted or donated")
            self._pins += 1

    def is_ready(self) -> bool:
        return self._use(is_over)

    def wait(self) -> Self:
        self._use(self._client.wait_for)
        return self

    def delete(self) -> None:
        with self._client.lock:
            self._deleted = True
            if not self._pins and not self._client.leaked:
                self._raw = None

    def _download(self) -> Array:
        return self._use(self._client.download)

    def _pin(self) -> int:
        def pin(raw: RawArray) -> int:
            self._client.wait_for(raw)
            with raising(ExecutionError):
                address = int(raw.unsafe_buffer_pointer())
            self._hold()
            return address

        return self._use(pin)

    def _unpin(self) -> None:
        with self._client.lock:
            self._pins -= 1
            if self._deleted:
                self.delete()

    def __reduce__(self) -> Any:
        raise ArgumentError("a Buffer cannot be copied or pickled; use np.asarray(buffer)")
