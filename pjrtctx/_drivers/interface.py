"""What a driver implements. tests/conformance holds each driver to it.

Everything here is thread-safe, and keeps alive what it needs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from pjrtctx._drivers.buffer import Buffer
from pjrtctx._drivers.device import Device
from pjrtctx._drivers.handlers import Copier
from pjrtctx._drivers.lifetime import Lifetime
from pjrtctx._types.dtypes import Array
from pjrtctx._types.errors import PlatformUnavailable
from pjrtctx._types.options import PluginOption
from pjrtctx._types.spec import Signature

if TYPE_CHECKING:
    from pjrtctx._drivers.coordination import Membership

ALIGNMENT = 64  # of an array that the CPU's plugin can read where it lies

Bound = Mapping[int, Sequence[Buffer]]  # for an input, the buffer on each local device
Reader = Callable[[int, int, Array, int], None]  # a card, an address, what to fill, and a stream


@dataclass(frozen=True, eq=False)
class Plugin:
    """A loaded plugin, as `Context.plugin` describes it.

    Attributes:
        path: The path of its library, or "jaxlib" for jaxlib's built-in client.
        api_version: The major and minor version of its PJRT API. jaxlib's client has none.
        attributes: What the plugin says of itself, such as its StableHLO version.
        extensions: The names of the PJRT extensions that it has.
    """

    path: str
    api_version: tuple[int, int] | None
    attributes: Mapping[str, PluginOption]
    extensions: tuple[str, ...]


class DeviceFacts(NamedTuple):
    """A device as its plugin describes it."""

    id: int
    ordinal: int  # its number in the vendor's own API
    kind: str
    attributes: Mapping[str, PluginOption]
    process: int = 0
    is_local: bool = True


class Launcher(Protocol):
    """Runs a program on its bound inputs and, in the other places, `arguments`.

    An argument is a live Buffer on the program's device or a C-contiguous array, of exactly the
    input's shape and dtype, and a Buffer that is donated occurs once. If not, the result is None
    and nothing has happened. With several devices, the arguments are the first local device's,
    then the second's, and so are the results.
    """

    def start(self, arguments: tuple[Any, ...], /) -> tuple[Buffer, ...] | None: ...

    def run(self, arguments: tuple[Any, ...], /) -> tuple[Array, ...] | None:
        results = self.start(arguments)
        return None if results is None else tuple(result._download() for result in results)


class Program(ABC):
    """A program compiled for certain devices. Its results must be row-major."""

    @abstractmethod
    def launcher(self, signature: Signature, bound: Bound) -> Launcher:
        """`signature` must be that of one device's part. `bound` buffers are never consumed."""

    @abstractmethod
    def shardings(self) -> tuple[list[bytes], list[bytes]]:
        """A serialized OpSharding for each input and each output of a partitioned program."""

    @abstractmethod
    def serialize(self) -> bytes:
        """Native code. Raises CompileError if the plugin cannot give it."""

    @abstractmethod
    def statistics(self) -> dict[str, Any]:
        """XLA's cost analysis and memory sizes, as far as the plugin gives them."""


class Client(Lifetime):
    copier = Copier()  # for the arrays of callbacks
    brief_microseconds: int  # for how long a wait may poll, if its driver ever does
    adopts = False
    twin_count = 0  # how often `open_twin` may be called

    @abstractmethod
    def devices(self) -> list[DeviceFacts]:
        """Those of every process in its job."""

    @abstractmethod
    def memory_stats(self, device_id: int) -> dict[str, int]:
        """Empty if the allocator keeps none."""

    @abstractmethod
    def upload(self, array: Array, device: Device, borrows: bool = False) -> Buffer:
        """A snapshot of a C-contiguous array, whose dtype is an object in ELEMENT_TYPES.

        With `borrows`, the client may use the array's memory, which must then never change.
        """

    def adopt(self, array: Array, device: Device) -> Buffer:
        """Returns a Buffer for an array that never changes. It lies in its memory if `adopts`."""
        return self.upload(array, device).wait()

    def copy_in(self, producer: Any, device: Device) -> Buffer | Array | None:
        """A snapshot of a DLPack producer's tensor, if that is on `device` and can be read."""
        return None

    def read_with(self, read: Reader) -> None:
        """Offers the vendor's own copy to the host, which ends much sooner than the plugin's."""

    @abstractmethod
    def bind(self, buffers: Sequence[Buffer]) -> object:
        """While the result lives, these count as weights, which no run consumes."""

    @abstractmethod
    def compile(self, bytecode: bytes, options: bytes, devices: Sequence[Device]) -> Program:
        """Takes a StableHLO portable artifact and a serialized CompileOptionsProto."""

    @abstractmethod
    def deserialize(self, native: bytes, options: bytes, devices: Sequence[Device]) -> Program:
        """Takes what `serialize` gave on the same plugin, for the same device and options."""

    @abstractmethod
    def version(self) -> str:
        """The plugin's words for its runtime, such as CUDA's version."""

    def allow_overlap(self, create_client: Callable[[], "Client"], count: int) -> None:
        """Offers more clients like it: `count` for runs side by side, and one in a forked child."""

    def open_twin(self) -> "Client":
        """Returns another client like this one, which is closed when this one is."""
        raise PlatformUnavailable("this client has no twins")


class Driver(ABC):
    """One per plugin and process; never unloaded."""

    plugin: Plugin

    @abstractmethod
    def create_client(
        self, options: Mapping[str, PluginOption], job: "Membership | None"
    ) -> Client: ...

    @abstractmethod
    def register_ffi(self, name: str, handler: int, platform: str) -> None:
        """Raises PlatformUnavailable if the plugin takes no handlers. It may drop one silently."""

    def register_kernel(self, name: str, handler: int, platform: str) -> None:
        """For one of jaxlib's own handlers, which work whichever FFI version they report."""
        self.register_ffi(name, handler, platform)

    def topology(self, name: str, options: Mapping[str, PluginOption]) -> Client:
        """A client that only compiles, for devices that need not be here."""
        raise PlatformUnavailable(f"{self.plugin.path} cannot compile for an absent device")

    def profiling(self) -> AbstractContextManager[list[bytes]]:
        """The list gets a serialized XSpace at the end, if the plugin has a profiler."""
        return nullcontext([])
