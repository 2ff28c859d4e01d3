from collections.abc import Callable, Container
from typing import Any, Self

from pjrtctx._types.dtypes import Array, DType
from pjrtctx._types.spec import TensorSpec

class Client:
    refusal: str | None
    abandoned: bool
    leaked: bool
    has_reader: bool
    is_paused: bool
    brief_microseconds: int
    def __init__(
        self,
        handle: int,
        functions: dict[int, tuple[int, int]],
        options_size: int,
        element_types: dict[DType, int],
        buffer_type: type[Buffer],
        on_host: bool,
        /,
    ) -> None: ...
    def _upload(
        self,
        array: Array,
        shape: tuple[int, ...],
        device: object,
        device_handle: int,
        borrows: bool = ...,
        /,
    ) -> Any: ...
    def _adopt(
        self, handle: int, shape: tuple[int, ...], dtype: DType, device: object, /
    ) -> Any: ...
    def _has_work(self) -> bool: ...
    def _destroy_handles(self) -> None: ...
    def _restart(self, handle: int, /) -> list[tuple[Any, int]]: ...

class Buffer:
    def wait(self) -> Self: ...
    def is_ready(self) -> bool: ...
    def delete(self) -> None: ...
    def _download(self) -> Array: ...
    def _pin(self) -> int: ...
    def _unpin(self) -> None: ...
    def _swap_handles(self, other: Any, /) -> None: ...

class Launcher:
    overflow: Any
    def __init__(
        self,
        client: Client,
        owner: object,
        executable: int,
        device_count: int,
        specs: tuple[tuple[Any, DType, object, int, object, bool], ...],
        input_count: int,
        /,
    ) -> None: ...
    def start(self, arguments: tuple[Any, ...], /) -> tuple[Any, ...] | None: ...
    def run(self, arguments: tuple[Any, ...], /) -> tuple[Array, ...] | None: ...

def dlpack_export(
    owner: object,
    address: int,
    device: tuple[int, int],
    element: tuple[int, int],
    shape: tuple[int, ...],
    versioned: bool,
    copied: bool,
    /,
) -> object: ...
def dlpack_import(
    capsule: object, host_types: Container[int], dtypes: dict[tuple[int, int], DType], /
) -> Array: ...
def python_handler(
    function: Callable[[int, int, tuple[int, ...], tuple[int, ...]], bool], on_stream: bool, /
) -> int: ...
def forwarding_handler(address: int, /) -> int: ...
def read_memory(sources: tuple[int, ...], specs: tuple[TensorSpec, ...], /) -> list[Array]: ...
def write_memory(destinations: tuple[int, ...], arrays: list[Array], /) -> None: ...
def copy_corners(triples: list[Any], carry_out: Callable[[bytes, int], object], /) -> list[Any]:
    """Takes a target, a source and a shape for each copy, and returns those that it has left.

    `carry_out` gets a table of moves and their total bytes, while the Buffers are pinned.
    """

def flatten(template: Any, value: Any, /) -> tuple[Any, ...] | None: ...
def unflatten(template: Any, leaves: tuple[Any, ...], /) -> Any: ...
def idle_callback() -> int: ...
def release_free_memory() -> None: ...
def release_code(address_in_library: int, /) -> None: ...
def hang_thread_at_exit() -> None: ...
def skip_static_destructors() -> None: ...
def swap_allocator(earlier: object, /) -> object:
    """With None, has NumPy use our arena in this context. Give its result back to end that."""
